from lightning_data_kit.engine.inspection import copies  # noqa
