"""The plans of a stream, whose length may be known only once it has been read."""

from collections.abc import Callable

from lightning_data_kit.engine.progress.schedule import Position, Schedule
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Span
from lightning_data_kit.order.plan import Plan

_ENDLESS = 1 << 60


class StreamSchedule(Schedule):
    """Plans an epoch of unknown length as an endless one, until its end has been read.

    Args:
        declared: Returns the number of samples in an epoch, or in a usual one for ``None``, if that is known.
        probe: Fingerprints all that decides the order.
    """

    def __init__(
        self,
        split: str,
        declared: Callable[[int | None], int | None],
        probe: Callable[[], str],
        size: int,
        world_size: int,
        drop_last: bool,
    ) -> None:
        super().__init__(split, lambda *_: Span(0, 0), int, size, world_size, drop_last)
        self.declared, self._probe = declared, probe
        self._found: dict[int, int] = {}  # the lengths of the epochs whose ends have been read

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if (samples := self.declared(None)) is None:
            raise TypeError(f"The {self.split} stream's length is unknown.")
        return len(self.cut(0, samples))

    def cut(self, start: int, stop: int) -> Plan:
        """Return the steps between two positions of an epoch that ends at the second."""
        try:
            plan = Plan(Span(0, stop), self.size, self.world_size, drop_last=self.drop_last, start=start)
        except DataError as error:
            raise DataError(f"The {self.split} split is too small: {error} Use fewer ranks or more data.") from None
        if not (start or len(plan)):
            raise DataError(
                f"The {self.split} split has {stop} samples, which make no batch. Check the stream, key and drop_last, "
                "or pass val=None for no validation."
            )
        return plan

    def note_read(self, epoch: int, samples: int, ended: bool) -> None:
        """Take note of how much of an epoch has been read, which must fit its declared length."""
        declared = self.declared(epoch)
        if declared is not None and (samples > declared or (ended and samples < declared)):
            raise DataError(
                f"The {self.split} stream says that it has {declared:,} samples, but gives "
                f"{f'{samples:,}' if ended else 'more'}. Correct its length, or leave that out."
            )
        if ended:
            self._found[epoch] = samples

    def plan(self, start: Position) -> Plan:
        return self.cut(start.offset, self.declared(start.epoch) or self._found.get(start.epoch, _ENDLESS))

    def steps_left(self, start: Position) -> int | None:
        return None if self.declared(start.epoch) is None else super().steps_left(start)

    def batch_number(self, at: Position) -> int:
        return -(-at.offset // self.size) if self.declared(at.epoch) is None else super().batch_number(at)

    def probe(self, at: Position) -> str:
        return self._probe()
