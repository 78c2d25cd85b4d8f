"""From a decoded sample to one of the output's size: `Augment`, mosaics, and other libraries' transforms."""

from lightning_data_kit.vision.transforms import adapters  # noqa: F401  (it registers itself with the engine)
