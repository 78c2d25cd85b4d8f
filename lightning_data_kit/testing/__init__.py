"""The contract test that every DataModule of the library passes, for your own subclasses too."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.testing.contract import check_datamodule
    from lightning_data_kit.testing.ranks import run_ranks
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["check_datamodule", "run_ranks"]
