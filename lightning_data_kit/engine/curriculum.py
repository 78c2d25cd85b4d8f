"""The arguments that are set during training, as by a curriculum, which a resumed run takes up again.

Lightning does not call again the hook that set them, so a checkpoint holds each with the value that it replaced.
"""

from typing import Any

from lightning_data_kit.engine.arguments import savable, shown
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.messages import inform, warn


def noted(changed: State, module: Any, name: str, value: Any) -> State:
    """Return the record of changes with an assignment that is about to be made."""
    entry: State = {"first": _first(changed, module, name)}
    if name == "sampler" and (isinstance(value, list | tuple) or hasattr(value, "ndim")):
        entry["value"] = value.tolist() if hasattr(value, "tolist") else list(map(float, value))
    elif kept := savable({name: value})[0]:
        entry["value"] = kept[name]
    return {**changed, name: entry}


def take_up(saved: State, changed: State, module: Any) -> None:
    """Set what a saved run had set. An argument that now begins with another value than it did then is left alone."""
    for name, entry in saved.items():
        if not hasattr(module, name) or _first(changed, module, name) != entry["first"]:
            continue
        if "value" in entry:
            setattr(module, name, entry["value"])
            inform(f"{name}={shown(entry['value'])}, as it was set during the saved run.")
        else:
            warn(
                f"{name} was set during the saved run, to something that a checkpoint cannot hold. Set it again in "
                "train_dataloader, by trainer.current_epoch."
            )


def _first(changed: State, module: Any, name: str) -> str:
    """Describe the value that an argument had when training began."""
    if name in changed:
        return str(changed[name]["first"])
    value = getattr(module, name)
    kept = savable({name: value})[0]
    return repr(kept[name]) if kept else shown(value)
