"""What ``fabric.setup_dataloaders`` does for a loader."""

from typing import Any

from lightning_data_kit.engine.frameworks.callers import arguments_of
from lightning_data_kit.engine.ranks.all_gather import refusing_unequal_shapes


def join(loader: Any) -> None:
    """Give a loader Fabric's data-parallel rank and device, and have ``fabric.all_gather`` check its shapes."""
    call = arguments_of("Fabric.setup_dataloaders")
    fabric, strategy = call["self"], call["self"].strategy
    if shard := getattr(strategy, "distributed_sampler_kwargs", None):
        loader.place(rank=shard["rank"], world_size=shard["num_replicas"])
    if call["move_to_device"]:
        loader.place(device=fabric.device)
    if fabric.world_size > 1 and "all_gather" not in vars(strategy):
        strategy.all_gather = refusing_unequal_shapes(strategy.all_gather)
