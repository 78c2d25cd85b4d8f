"""Orders without an end, and the epochs of ``steps_per_epoch``, which are stretches of one."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from lightning_data_kit.engine.progress.state import State


def stretch_of(epoch: int, length: int, saved: State | None, multiple: int) -> range:
    """Return where an epoch lies in the order.

    It comes after whatever a restored run had read at its own size, and starts at a multiple of the given number.
    """
    known, start = 0, 0  # an epoch, and where it starts
    if saved and saved.get("stretch") and epoch >= saved["position"]["epoch"]:
        known, (start, stop) = saved["position"]["epoch"], saved["stretch"]
        if saved["position"]["offset"]:
            if epoch == known:
                return range(start, stop)
            known, start = known + 1, stop
    start += -start % multiple + (epoch - known) * length
    return range(start, start + length)


class Cursor:
    """Keeps an order open between the stretches that are read of it."""

    def __init__(self) -> None:
        self._open: tuple[Any, int, Iterator[Any]] | None = None

    def read(self, stretch: range, name: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Yield a stretch of the order that ``name`` stands for, from its beginning again only if there is need."""
        kept, self._open = self._open, None
        _, position, order = kept if kept and kept[0] == name and kept[1] <= stretch.start else (name, 0, begin())
        try:
            for item in islice(order, stretch.stop - position):
                position += 1
                if position > stretch.start:
                    yield item
        except GeneratorExit:  # an epoch that was cut short
            pass
        self._open = name, position, order
