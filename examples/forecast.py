"""An MLP that forecasts an hourly series, scored beside the seasonal naive forecasts.

python examples/forecast.py fit --config examples/forecast.yaml --data.data hour.csv
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torchmetrics import MeanAbsoluteError

from lightning_data_kit import TimeSeriesDataModule

DAY, WEEK = 24, 168


class Forecaster(pl.LightningModule):
    """Forecasts each hour of the next day from the same hour of earlier days, the last day, and what is known."""

    def __init__(self, history: int, num_past: int, num_future: int, width: int = 64, lr: float = 2e-3):
        super().__init__()
        self.save_hyperparameters()
        self.last_day = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(DAY * num_past, 8), nn.Tanh())
        inputs = 2 * (history // DAY) + 8 + num_future
        self.layers = nn.Sequential(
            nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )
        self.errors = nn.ModuleDict({name: MeanAbsoluteError() for name in ("error", "day_before", "week_before")})

    def forward(self, batch):
        same_hours = [part[..., 0].unflatten(1, (-1, DAY)).mT for part in (batch.past, batch.past_mask)]
        last_day = self.last_day(batch.past[:, -DAY:])[:, None].expand(-1, DAY, -1)
        return self.layers(torch.cat([*same_hours, last_day, batch.future], dim=2)).squeeze(2)

    def training_step(self, batch):
        return (self(batch) - batch.target)[batch.target_mask].abs().mean()

    def validation_step(self, batch):
        """Log mean absolute errors in the file's units, over the hours for which all three forecasts exist."""
        seen, is_seen = batch.past[..., 0], batch.past_mask[..., 0]
        forecasts = {"error": self(batch), "day_before": seen[:, -DAY:], "week_before": seen[:, -WEEK : DAY - WEEK]}
        scored = batch.target_mask & is_seen[:, -DAY:] & is_seen[:, -WEEK : DAY - WEEK]
        for name, forecast in forecasts.items():
            self.errors[name].update(self.in_units(forecast)[scored], self.in_units(batch.target)[scored])
            self.log(name, self.errors[name], prog_bar=True)

    test_step = validation_step

    def in_units(self, values):
        return torch.from_numpy(self.trainer.datamodule.decode(values)).to(values)

    def predict_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.history", "model.history")
        for fact in ("num_past", "num_future"):
            parser.link_arguments(f"data.{fact}", f"model.{fact}", apply_on="instantiate")


def main(args=None):
    return CLI(Forecaster, TimeSeriesDataModule, args=args)


if __name__ == "__main__":
    main()
