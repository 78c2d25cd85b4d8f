"""Let torchmetrics' mean average precision be computed when ranks have scored different numbers of images."""

import lightning.pytorch as pl
import torch
from torchmetrics.detection import MeanAveragePrecision


def even_out(model: pl.LightningModule) -> None:
    """Give each rank's metrics equally many images, by adding empty ones, which change no score.

    torchmetrics gathers them one image at a time, so ranks with different counts would hang or crash.
    """
    for metric in model.modules():
        if isinstance(metric, MeanAveragePrecision):
            states = [state for state in metric.metric_state.values() if isinstance(state, list) and state]
            count = max(map(len, states), default=0)
            most = int(model.trainer.strategy.reduce(torch.tensor(count, device=model.device), reduce_op="max"))
            for state in states:
                state.extend([state[-1][:0]] * (most - count))
