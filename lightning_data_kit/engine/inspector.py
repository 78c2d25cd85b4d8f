from lightning_data_kit.engine.inspection.inspector import *  # noqa
