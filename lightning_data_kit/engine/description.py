"""What ``print`` says of a DataModule."""

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.loading.assembler import error_message
from lightning_data_kit.engine.named_sets import run_named, set_names
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.errors import DataError


def described(run: Run) -> str:
    """Read the data, and say what it holds and how it is split."""
    try:
        run.kind.prepare("fit")
        run.fitted()
        sizes = [f"{split}: {run.splits.size_of(split)}" for split in SPLITS if split in run.splits]
        for split, name in set_names(run):
            sizes.append(f"{split}/{name}: {run_named(run, split, name).splits.size_of(split)}")
        lines = [*run.summaries.values(), ", ".join(sizes), run.splits.changes()]
    except (DataError, OSError) as error:
        lines = [f"The data cannot be read yet: {error_message(error)}"]
    return "\n".join([f"{type(run.module).__name__}({shown(run.module.data)})", *filter(None, lines)])
