"""The kinds of target that move with an image. `Field` is the contract, and a `Schema` says which name is which."""

from lightning_data_kit.vision.fields.field import Field, Overlay, Warp
from lightning_data_kit.vision.fields.schema import DEFAULT_IGNORE_INDEX, STANDARD_SCHEMA, Schema

__all__ = ["DEFAULT_IGNORE_INDEX", "STANDARD_SCHEMA", "Field", "Overlay", "Schema", "Warp"]
