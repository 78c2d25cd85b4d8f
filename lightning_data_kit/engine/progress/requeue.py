"""Puts off Lightning's answer to Slurm's requeue signal until every rank stands before the same batch.

Lightning saves its checkpoint inside the signal handler. That may be half way through an optimizer's step, or on one
rank while another waits for it in a backward pass.
"""

import signal
from typing import Any

from torch.utils._pytree import tree_leaves

from lightning_data_kit.engine.run import Run


class Requeue:
    """Notes the signal during a fit. All ranks must call its methods together."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._signal: int | None = None
        self._has_come = False

    def listen(self) -> None:
        """Take the signal over, if it has Lightning's handler and not one of the user's."""
        number = getattr(self._trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
        handlers = getattr(number and signal.getsignal(number), "signal_handlers", ())
        self._signal, self._has_come = number if self._save_and_requeue in handlers else None, False
        if self._signal:
            signal.signal(self._signal, self._note)  # Lightning puts the first handler back after the fit

    def answer(self) -> None:
        """Have Lightning save and requeue, if any rank has had the signal."""
        if self._signal and self._trainer.strategy.reduce_boolean_decision(self._has_come, all=False):
            self._save_and_requeue(self._signal, None)
            self._has_come = False  # only now, because a signal that came meanwhile is the same request

    def answer_in_validation(self) -> None:
        """Call `answer` if the ranks have equally many batches, which only a DataModule's loaders ensure."""
        if self._signal and self._trainer.state.fn == "fit" and not self._trainer.sanity_checking:
            loaders = tree_leaves(self._trainer.val_dataloaders)
            if all(isinstance(getattr(loader, "run", None), Run) for loader in loaders):
                self.answer()

    @property
    def _save_and_requeue(self) -> Any:
        return self._trainer._signal_connector._slurm_sigusr_handler_fn

    def _note(self, *_: Any) -> None:
        self._has_come = True
