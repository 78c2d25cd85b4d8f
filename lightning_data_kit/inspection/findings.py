from lightning_data_kit.engine.inspection.findings import *  # noqa
