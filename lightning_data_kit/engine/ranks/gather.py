"""`gather`: every rank's rows in one tensor."""

from typing import Any

import torch
import torch.distributed as dist

from lightning_data_kit.engine.loading.placement import process_group_rank
from lightning_data_kit.engine.progress.internals import calling_trainer
from lightning_data_kit.engine.ranks.collectives import Group, backend_device, data_parallel_group, gather_nested
from lightning_data_kit.errors import DataError


def gather(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """Concatenate the rows of all ranks in rank order, however many each has. Every rank must call it.

    Gradients flow back to the rank that each row came from, summed over the ranks. So under DDP a contrastive loss on
    the gathered rows gives the gradients that one process would. Without a process group it returns the tensor.

    Args:
        tensor: Of shape ``[n, ...]``, on any device and of any dtype. A scalar counts as one row. A rank without rows
            may pass ``torch.empty(0)``.
        group: A process group. By default a running Trainer's data-parallel ranks, so that tensor-parallel peers
            count once. Outside a Trainer, all ranks.

    Returns:
        A tensor of shape ``[total rows, ...]``, the same on every rank.

    Raises:
        DataError: On every rank, if the ranks' rows differ in shape.
    """
    if not isinstance(tensor, torch.Tensor):
        raise DataError(f"gather takes one tensor, not a {type(tensor).__name__}. Join a list with torch.cat first.")
    tensor = tensor if tensor.ndim else tensor[None]
    trainer = calling_trainer() if group is None else None
    if (trainer.world_size if trainer else process_group_rank()[1]) == 1:
        return tensor
    group = data_parallel_group(trainer) if trainer else group
    wants_grad = tensor.requires_grad and torch.is_grad_enabled()
    parts, wanted = zip(*gather_nested((tensor.detach(), wants_grad), group), strict=True)
    filled = [part.to(tensor.device) for part in parts if len(part)]
    if len({part.shape[1:] for part in filled}) > 1:
        raise DataError(
            f"gather joins tensors along their first dimension, so the others must agree, but the ranks have shapes "
            f"{[list(part.shape) for part in parts]}. Pad them to one size, or flatten them."
        )
    joined = torch.cat(filled) if filled else max(parts, key=torch.Tensor.dim).to(tensor.device, copy=True)
    if not any(wanted):
        return joined
    start = sum(map(len, parts[: dist.get_rank(group)]))
    own = tensor if wants_grad else torch.empty(0, requires_grad=True)  # every rank must join the backward pass
    result: torch.Tensor = _SumGradients.apply(own, joined, start, group)
    return result


class _SumGradients(torch.autograd.Function):
    """Ties the gathered rows to this rank's own, which get the sum of every rank's gradient for them."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, joined: torch.Tensor, start: int, group: Group) -> torch.Tensor:
        ctx.start, ctx.shape, ctx.device, ctx.group = start, own.shape, own.device, group
        return joined.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        device = backend_device(ctx.group, [gradient.device.type])
        total = gradient.to(device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.start : ctx.start + ctx.shape[0]].reshape(ctx.shape).to(ctx.device), None, None, None
