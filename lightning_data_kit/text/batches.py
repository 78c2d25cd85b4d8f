"""The batches of texts and of language models."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from numpy.typing import NDArray

from lightning_data_kit.engine.batch import Batch, Packed
from lightning_data_kit.engine.buffers import BufferPool
from lightning_data_kit.engine.devices import to_device


class TextBatch(Batch):
    """Texts padded on the right to the longest of them. It unpacks as ``tokens, lengths, target``.

    Attributes:
        tokens: Ids, as int64 ``[B, T]``.
        lengths: Tokens in each text, at least 1, as int64 on the CPU.
        target: Classes as int64 ``[B]``, numbers as float32 ``[B]`` or ``[B, K]``, or ``None``.
        segments: For pairs, the text that each token belongs to, as int64 ``[B, T]``: BERT's ``token_type_ids``.
    """

    fields = ("tokens", "lengths", "target")
    on_host = ("lengths",)

    def __init__(
        self,
        ids: torch.Tensor,
        lengths: torch.Tensor,
        target: torch.Tensor | None,
        tokens: torch.Tensor,
        segments: torch.Tensor | None = None,
    ) -> None:
        self.tokens, self.lengths, self.target, self.segments, self.ids = tokens, lengths, target, segments, ids

    @property
    def mask(self) -> torch.Tensor:
        """True at tokens and False at padding, as bool ``[B, T]``."""
        device = self.tokens.device
        return torch.arange(self.tokens.shape[1], device=device) < self.lengths.to(device, non_blocking=True)[:, None]


class LanguageModelBatch(Batch):
    """Windows of running text. It unpacks as ``inputs, targets``.

    Attributes:
        inputs: Ids, as int64 ``[B, sequence_length]``.
        targets: The token after each of them.
        ids: Each window's number. The text goes on in the window with the next number.
    """

    fields = ("inputs", "targets")

    def __init__(self, ids: torch.Tensor, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self.inputs, self.targets, self.ids = inputs, targets, ids


class CarriedState:
    """Carries a recurrent model's state from one `LanguageModelBatch` to the next, for the rows whose text goes on.

    The other rows start from zeros, so nothing need be done at a new epoch, a smaller last batch or a resume.

    Args:
        dim: The dimension of the state's tensors that has an entry for each row. It is 1 for torch's RNNs.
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


@dataclass
class Steps(Packed):
    """Many batches in a few arrays, which go to the device whole. The arrays are the batch's arguments, in order."""

    kind: type[Batch]
    sizes: list[int]
    rows: dict[str, NDArray | None]  # with an entry for each sample
    widths: list[int] = field(default_factory=list)
    padded: list[NDArray] = field(default_factory=list)  # each batch's rows at its width, flat

    def unpack(self, device: torch.device, buffers: BufferPool) -> list[Any]:
        columns: list[Any] = []
        # The pieces never overlap, so autograd need not treat them as views of one tensor.
        for name, values in self.rows.items():
            place = torch.device("cpu") if name in self.kind.on_host else device
            whole = None if values is None else to_device(values, place)
            columns.append(itertools.repeat(None) if whole is None else whole.unsafe_split_with_sizes(self.sizes))
        cells = [size * width for size, width in zip(self.sizes, self.widths, strict=False)]
        for flat in self.padded:
            pieces = to_device(flat, device).unsafe_split_with_sizes(cells)
            columns.append(map(torch.Tensor.view, pieces, self.sizes, self.widths))
        return list(map(self.kind, *columns))
