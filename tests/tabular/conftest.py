import numpy as np
import pandas as pd
import pytest
import torch

from lightning_data_kit import TabularDataModule


@pytest.fixture
def people():
    """Make a table with a column of each kind."""

    def make(rows=200, seed=0):
        rng = np.random.default_rng(seed)
        age = rng.integers(18, 80, rows).astype(float)
        country = rng.choice(["NA", "NO", "DE"], rows)
        columns = {
            "PersonId": np.arange(rows) + 100,
            "name": [f"Person {number}" for number in range(rows)],
            "age": np.where(rng.random(rows) < 0.2, np.nan, age),
            "country": country,
            "income": rng.lognormal(10, 1, rows).round(2),
            "member": rng.random(rows) < 0.5,
            "agent": rng.choice(["007", "7", "012"], rows),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D"),
            "bought": np.where((age > 50) | (country == "DE"), "yes", "no"),
        }
        return pd.DataFrame(columns)

    return make


@pytest.fixture
def from_csv(tmp_path):
    """Make a DataModule over a file of this text or DataFrame, with one unshuffled training split by default."""

    def make(content, target=None, **arguments):
        path = tmp_path / "table.csv"
        path.write_text(content if isinstance(content, str) else content.to_csv(index=False))
        return TabularDataModule(path, target, **{"val": None, "shuffle": False, "batch_size": 10**4, **arguments})

    return make


@pytest.fixture
def whole():
    """Return all of a split as one batch, in the order of its ids."""

    def join(module, split="train"):
        batches = list(module.loader(split))
        order = torch.cat([batch.ids for batch in batches]).argsort()
        names = [name for name, value in vars(batches[0]).items() if value is not None]
        return batches[0].replace(**{name: torch.cat([vars(it)[name] for it in batches])[order] for name in names})

    return join
