"""Run a model on a preview's batch, and read what it returns."""

import inspect
import itertools
from typing import Any

import torch

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.devices import moved
from lightning_data_kit.engine.outputs import scores_in
from lightning_data_kit.errors import DataError


def output_of(model: Any, batch: Batch) -> Any:
    """Return what a model's own ``predict_step`` gives, or else its ``forward`` of the images. An output stays one.

    It runs in evaluation mode where it is, and each of its modules gets its mode back.
    """
    if not isinstance(model, torch.nn.Module):
        return model
    tensors = (it for it in itertools.chain(model.parameters(), model.buffers()) if it.is_floating_point())
    if (like := next(tensors, None)) is not None:
        batch = moved(batch, like.device).cast(like.dtype)
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            if (step := _own_predict_step(model)) is None:
                return model(batch[0])
            return step(batch, **dict.fromkeys(_required(step)[1:], 0))  # batch_idx and dataloader_idx
    finally:
        for module, training in modes:
            module.train(training)  # which sets its children, but they come later


def tensor_in(output: Any, count: int, wanted: str) -> torch.Tensor:
    """Return a prediction with a row for each sample, on the CPU, and as float32 if it is of floats."""
    output = scores_in(output)
    try:
        tensor = torch.as_tensor(output).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise DataError(f"predictions must be {wanted}, not this {type(output).__name__}.") from None
    if tensor.shape[:1] != (count,):
        raise DataError(f"predictions must be {wanted} with B={count}, for this one batch, not {list(tensor.shape)}.")
    return tensor.float() if tensor.is_floating_point() else tensor


def probabilities(scores: torch.Tensor) -> torch.Tensor:
    """Return independent scores from 0 to 1. If any lies outside, they are logits."""
    return scores.sigmoid() if ((scores < 0) | (scores > 1)).any() else scores.float()


def _own_predict_step(model: torch.nn.Module) -> Any:
    """Lightning's default would hand ``forward`` the whole batch."""
    step = getattr(model, "predict_step", None)
    return None if getattr(step, "__qualname__", "") == "LightningModule.predict_step" else step


def _required(step: Any) -> list[str]:
    parameters = inspect.signature(step).parameters.values()
    return [it.name for it in parameters if it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD]
