"""What a DataModule holds only while it is run, by a Trainer or by a loop of the user's own."""

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any

from lightning_data_kit.engine.loading.placement import Placement, process_group_placement
from lightning_data_kit.engine.progress.internals import calling_trainer, placement_in
from lightning_data_kit.engine.progress.schedule import OwnClock, Schedule
from lightning_data_kit.engine.progress.state import State, saved_position
from lightning_data_kit.engine.progress.trainer_link import TrainerLink

if TYPE_CHECKING:
    from lightning_data_kit.engine.loading.loader import Loader


class Run:
    """Knows who runs a DataModule, where, and how far they have come. A copy or a pickle keeps only the seed.

    Attributes:
        seed: The one that a checkpoint or rank 0 has given, in place of the argument.
        link: To the Trainer that last ran the DataModule.
        own_clock: Counts the epochs while no Trainer does.
        held: What the loaders share until they are closed, such as a decode cache.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self.link: TrainerLink | None = None
        self.own_clock = OwnClock()
        self.loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self.held: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.seed,)

    @property
    def running_link(self) -> TrainerLink | None:
        """The link, while its Trainer is inside fit, validate, test or predict."""
        return self.link if self.link and self.link.is_running else None

    @property
    def schedule(self) -> Schedule | None:
        """That of the training loader, once there is one."""
        latest = self.own_clock.latest
        if self.link and self.link.schedule is not None:
            return self.link.schedule
        return latest.schedule if latest else None

    def placement(self, **given: Any) -> Placement:
        """Return where a loader runs now: what is given, else the running Trainer's, else the process group's."""
        link = self.running_link
        if trainer := link.trainer if link else calling_trainer():
            found = placement_in(trainer)
        else:  # after a Trainer has finished, its process group lives on, but a loop on one rank wants all the data
            found = Placement() if self.link else process_group_placement()
        return dataclasses.replace(found, **given) if given else found

    def position(self, restored: State | None) -> State | None:
        """Return the place to resume at, which is the restored one until something has been run."""
        latest = self.own_clock.latest
        if self.link and (self.link.is_running or self.link.schedule is not None or latest is None):
            return self.link.position()
        if latest is None:
            return restored
        return saved_position(latest.schedule, latest.schedule.after(latest.start, latest.taken))

    def close(self) -> None:
        """Stop all workers, and free what the loaders share."""
        for loader in list(self.loaders):
            loader.close()
        self.held.clear()
