"""The contract test that every DataModule of the library passes, for your own subclasses too."""

from lightning_data_kit.testing.contract import check_datamodule
from lightning_data_kit.testing.ranks import run_ranks

__all__ = ["check_datamodule", "run_ranks"]
