from lightning_data_kit.engine.inspection.pictures import *  # noqa
