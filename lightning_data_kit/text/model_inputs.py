"""Padding for the keyword arguments of ``transformers`` models."""

import torch

from lightning_data_kit.engine.arguments import check_count

IGNORED = -100
"""The label that their losses leave out."""


def padded(values: torch.Tensor, fill: int, multiple: int | None, side: str = "right") -> torch.Tensor:
    """Return rows filled up to a multiple of this many columns."""
    check_count("pad_to_multiple_of", multiple)
    if not (extra := -values.shape[1] % (multiple or 1)):
        return values
    return torch.nn.functional.pad(values, (extra, 0) if side == "left" else (0, extra), value=fill)
