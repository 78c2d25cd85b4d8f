"""Windows of large scenes as samples: where they lie, how they are read, and how they are split."""

from lightning_data_kit.tiles.settings import Tiles

__all__ = ["Tiles"]
