"""The batch of a language model, and a recurrent state that goes from one to the next."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.text.model_inputs import IGNORED, padded


class LanguageModelBatch(Batch):
    """Windows of running text. It unpacks as ``inputs, targets``.

    Attributes:
        inputs: Ids, as int64 ``[B, sequence_length]``.
        targets: The next token at each position.
        ids: Each window's number. The text continues in the window with the next number.

    Example:
        >>> inputs, targets = batch
        >>> inputs[:, 1:].equal(targets[:, :-1])
        True
    """

    fields = ("inputs", "targets")

    def __init__(self, ids: torch.Tensor, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self.inputs, self.targets, self.ids = inputs, targets, ids

    def to_transformers(self, pad_to_multiple_of: int | None = None) -> dict[str, torch.Tensor]:
        """Return the keyword arguments of a causal ``transformers`` model, whose loss is then that of ``targets``.

        Such a model shifts ``labels`` itself, so those lie one place behind ``targets``, and ``targets`` is
        given as ``shift_labels``. A model that ignores ``shift_labels`` leaves out each row's last target.
        Prompts have no targets. They give the arguments of ``generate``, and are never padded.

        Args:
            pad_to_multiple_of: Pad on the right, with positions that attention and the loss leave out.
        """
        if self.targets is None:
            return {"input_ids": self.inputs, "attention_mask": torch.ones_like(self.inputs)}
        labels = torch.nn.functional.pad(self.targets[:, :-1], (1, 0), value=IGNORED)
        return {
            "input_ids": padded(self.inputs, 0, pad_to_multiple_of),
            "attention_mask": padded(torch.ones_like(self.inputs), 0, pad_to_multiple_of),
            "labels": padded(labels, IGNORED, pad_to_multiple_of),
            "shift_labels": padded(self.targets, IGNORED, pad_to_multiple_of).contiguous(),
        }


class CarriedState:
    """Carries an RNN's hidden state from one `LanguageModelBatch` to the next.

    Rows whose text does not continue start from zeros. A new epoch, a smaller last batch and a resume therefore need no
    special handling.

    Args:
        dim: The batch dimension of the state's tensors. It is 1 for PyTorch's RNNs.

    Example:
        >>> embedding, lstm, carried = torch.nn.Embedding(100, 8), torch.nn.LSTM(8, 8, batch_first=True), CarriedState()
        >>> outputs, state = lstm(embedding(batch.inputs), carried.before(batch))
        >>> carried.keep(batch, state)
    """

    def __init__(self, dim: int = 1) -> None:
        self._dim = dim
        self._kept: tuple[torch.Tensor, Any] | None = None

    def keep(self, batch: LanguageModelBatch, state: Any) -> None:
        """Remember the state after a batch, without its graph: a tensor, or a tuple or list of them."""
        self._kept = batch.ids, apply_to_collection(state, torch.Tensor, torch.Tensor.detach)

    def before(self, batch: LanguageModelBatch) -> Any:
        """Return the state to start a batch with, or ``None`` if none has been kept."""
        if self._kept is None:
            return None
        ids, state = apply_to_collection(self._kept, torch.Tensor, torch.Tensor.to, batch.ids.device)
        rows = torch.arange(len(batch.ids), device=ids.device).clamp(max=len(ids) - 1)
        goes_on = ids[rows] + 1 == batch.ids

        def carried(part: torch.Tensor) -> torch.Tensor:
            moved = part.index_select(self._dim, rows).movedim(self._dim, -1)
            return moved.where(goes_on, 0).movedim(-1, self._dim).contiguous()

        return apply_to_collection(state, torch.Tensor, carried)
