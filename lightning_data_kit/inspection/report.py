from lightning_data_kit.engine.inspection.report import *  # noqa
