import numpy as np
import pandas as pd
import pytest

from lightning_data_kit import TimeSeriesDataModule


@pytest.fixture
def shops():
    """Make daily sales. A shop's first days are the same however many there are."""

    def make(days=60, names=("a", "b")):
        day, shop = np.divmod(np.arange(days * len(names)), len(names))
        return pd.DataFrame(
            {
                "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
                "shop": np.array(list(names))[shop],
                "sales": day + 1000.0 * shop,
                "price": np.sin(7.3 * day + shop).round(3),
            }
        )

    return make


@pytest.fixture
def sales():
    """Make a DataModule over `shops`."""

    def make(data, **arguments):
        defaults = {"time": "day", "target": "sales", "series": "shop", "history": 5, "horizon": 3}
        return TimeSeriesDataModule(data, **defaults | arguments)

    return make
