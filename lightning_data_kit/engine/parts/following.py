"""Tell which of today's parts are those that a checkpoint was trained with."""

from collections.abc import Callable, Mapping

from lightning_data_kit.engine.parts.layout import Piece
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import fingerprint
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import ResumeError


def followed_parts(
    pieces: Mapping[str, Piece], saved: Mapping[str, State], cut: Callable[[Piece, State], Splits]
) -> dict[str, str]:
    """Return each part's earlier name, found by its content, else by its held-out samples, else by its name.

    Args:
        saved: The earlier parts' states. That of a dataset which was no part has the name ``""``.
        cut: Returns a part's splits as they follow from a state.
    """

    def has_content(name: str, then: str) -> bool:
        return bool(saved[then]["data"]["fingerprint"] == fingerprint(pieces[name].source))

    def has_samples(name: str, then: str) -> bool:
        if not saved[then].get("held_out"):
            return False
        try:
            cut(pieces[name], saved[then]).check("train")
        except ResumeError:
            return False
        return True

    def is_the_first(name: str, then: str) -> bool:  # the checkpoint had one dataset, and no part is like it
        return not then and not pieces[name].part

    followed: dict[str, str] = {}
    for is_same in (has_content, has_samples, str.__eq__, is_the_first):
        may_share = is_same in (has_content, has_samples)  # a part may have been copied, or divided into several
        for name in [name for name in pieces if name not in followed]:
            free = [then for then in saved if may_share or then not in followed.values()]
            candidates = sorted(free, key=name.__ne__)
            if (then := next((then for then in candidates if is_same(name, then)), None)) is not None:
                followed[name] = then
    return followed
