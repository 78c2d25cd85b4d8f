"""All that the library says while it works: summaries, warnings and progress, on the first rank only."""

from lightning_data_kit.messages.logs import inform, log, warn
from lightning_data_kit.messages.tasks import progress, working

__all__ = ["inform", "log", "progress", "warn", "working"]
