"""The batch of texts, and the form in which many batches are made at once."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.batch import Batch, Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import all_to_device, to_device
from lightning_data_kit.text.model_inputs import padded
from lightning_data_kit.text.tokens import Padding

_USUAL_PADDING = Padding()


class TextBatch(Batch):
    """A batch of texts, padded to the longest one. It unpacks as ``tokens, lengths, target``.

    Attributes:
        tokens: Ids, as int64 ``[B, T]``.
        lengths: Tokens in each text, at least 1, as int64 on the CPU.
        target: Classes as int64 ``[B]``, numbers as float32 ``[B]`` or ``[B, K]``, or ``None``.
        segments: For pairs, the text that each token belongs to, as int64 ``[B, T]``: BERT's ``token_type_ids``.
        padding_side: ``"right"``, or ``"left"`` for a Hugging Face tokenizer that pads on the left.
        pad_id: The id of the padding token.

    Example:
        >>> dm = TextDataModule(pd.DataFrame({"text": ["a fine film", "dull"] * 20}))
        >>> dm.encode(["fine", "a dull film"]).mask.tolist()
        [[True, False, False], [True, True, True]]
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
        padding: Padding = _USUAL_PADDING,
        pad_id: int = 0,
    ) -> None:
        self.tokens, self.lengths, self.target, self.segments, self.ids = tokens, lengths, target, segments, ids
        self.padding_side, self.pad_id = padding.side, pad_id
        self._pad_segment, self._takes_segments = padding.segment, padding.has_segments

    @property
    def mask(self) -> torch.Tensor:
        """True at tokens and False at padding, as bool ``[B, T]``."""
        device, width = self.tokens.device, self.tokens.shape[1]
        columns, lengths = torch.arange(width, device=device), all_to_device(self.lengths, device)[:, None]
        return columns >= width - lengths if self.padding_side == "left" else columns < lengths

    def to_transformers(self, pad_to_multiple_of: int | None = None) -> dict[str, torch.Tensor]:
        """Return the keyword arguments of a ``transformers`` model, as in ``model(**batch.to_transformers()).loss``.

        They are ``input_ids`` and ``attention_mask``, ``labels`` if there is a target, and ``token_type_ids`` for
        pairs if the tokenizer's model takes them.

        Args:
            pad_to_multiple_of: Pad further, to a width that suits tensor cores or a compiled model.
        """
        filled = functools.partial(padded, multiple=pad_to_multiple_of, side=self.padding_side)
        inputs = {"input_ids": filled(self.tokens, self.pad_id), "attention_mask": filled(self.mask.long(), 0)}
        if self.segments is not None and self._takes_segments:
            inputs["token_type_ids"] = filled(self.segments, self._pad_segment)
        return inputs if self.target is None else {**inputs, "labels": self.target}


@dataclass
class PackedText(Packed):
    """Many batches in a few arrays, which go to the device whole. The arrays are the batch's arguments, in order."""

    kind: type[Batch]
    sizes: list[int]
    rows: dict[str, NDArray | None]  # with an entry for each sample
    widths: list[int] = field(default_factory=list)
    padded: list[NDArray] = field(default_factory=list)  # each batch's rows at its width, flat
    keywords: dict[str, Any] = field(default_factory=dict)  # the same for every batch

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
        return list(map(functools.partial(self.kind, **self.keywords), *columns))
