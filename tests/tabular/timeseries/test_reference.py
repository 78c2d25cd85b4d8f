"""Every window of seeded random panels, against a slow and obvious way to make them."""

import numpy as np
import pandas as pd
import pytest

from lightning_data_kit import TimeSeriesDataModule
from lightning_data_kit.tabular import store

STEPS, HORIZON_ROOM = 70, 6
AXES = {
    "numbers": lambda count: pd.Index(np.arange(count) * 5 - 42),
    "hours": lambda count: pd.date_range("2024-10-25 20:00", periods=count, freq="h", tz="Europe/Berlin"),
    "days": lambda count: pd.date_range("2024-02-20", periods=count, freq="D", tz="America/New_York"),
    "business days": lambda count: pd.date_range("2024-01-03", periods=count, freq="B"),
    "weeks": lambda count: pd.date_range("2023-11-05", periods=count, freq="W"),
    "month ends": lambda count: pd.date_range("1967-01-31", periods=count, freq="ME"),
    "quarters": lambda count: pd.date_range("2001-02-01", periods=count, freq="QS-FEB"),
}
COLORS = ["blue", "green", "red"]


def random_rows(rng):
    """Return rows by series and step. Series 0 is whole, and the others start late, end early and have gaps."""
    rows = {}
    for series in range(rng.integers(2, 6)):
        first, stop = (0, STEPS) if series == 0 else sorted(rng.choice(STEPS + 1, 2, replace=False))
        size = rng.normal()
        for step in range(first, stop):
            values = {name: rng.normal(10 * series, series + 1) for name in ("y", "z", "seen", "plan")}
            values["color"] = COLORS[step % 3 if series == 0 else rng.integers(3)]
            if series and rng.random() < 0.15:
                continue
            kept = {name: value for name, value in values.items() if not series or rng.random() > 0.15}
            rows[series, step] = {**kept, "size": size}
    return rows


class Reference:
    def __init__(self, rows, targets, arguments):
        self.rows, self.targets = rows, targets
        vars(self).update(arguments)
        test = STEPS - round(self.test * STEPS)
        val = test - round(self.val * STEPS)
        self.spans = {"train": (0, val - self.gap), "val": (val, test), "test": (test, STEPS)}
        self.trained = {key: row for key, row in rows.items() if key[1] < val - self.gap}
        self.seen = sorted({key[0] for key in self.trained if self.has_target(*key)})
        self.scales = {(name, series): self.scale(name, series) for name in targets for series, _ in rows}

    def has_target(self, series, step):
        return any(name in self.rows.get((series, step), {}) for name in self.targets)

    def scale(self, name, series):
        everyone = [row[name] for row in self.trained.values() if name in row]
        own = [row[name] for key, row in self.trained.items() if name in row and key[0] == series]
        if not (self.scale_per_series and own):
            return np.mean(everyone), np.std(everyone)
        return np.mean(own), np.std(own) or np.std(everyone)

    def origins(self, split):
        start, stop = self.spans[split]
        for series in sorted({series for series, _ in self.rows}):
            own = [step for one, step in self.rows if one == series]
            last = max((step for step in own if self.has_target(series, step)), default=-1)
            for origin in range(start, stop - self.horizon + 1):
                is_on_stride = (origin - start) % self.eval_stride == 0
                if split == "train":
                    is_on_stride = (stop - self.horizon - origin) % self.stride == 0
                if (
                    is_on_stride
                    and origin - min(own) >= self.min_history
                    and origin + self.horizon - 1 <= last
                    and any(self.has_target(series, step) for step in range(origin - self.history, origin))
                    and any(self.has_target(series, step) for step in range(origin, origin + self.horizon))
                ):
                    yield series, origin

    def column(self, name):
        """Return the mean and deviation of a column's values."""
        values = np.array([row[name] for row in self.trained.values() if name in row])
        return values.mean(), values.std() if np.ptp(values) else 1

    def features(self, names, series, steps):
        columns = []
        for name in names:
            name, _, category = name.partition("=")
            cells = [self.rows.get((series, step), {}).get(name) for step in steps]
            if category:
                columns.append([np.nan if cell is None else cell == category for cell in cells])
            else:
                center, spread = self.scales[name, series] if name in self.targets else self.column(name)
                columns.append([np.nan if cell is None else (cell - center) / spread for cell in cells])
        return np.array(columns, float).T


def assert_same(values, mask, expected):
    np.testing.assert_array_equal(mask.numpy().reshape(expected.shape), ~np.isnan(expected))
    np.testing.assert_allclose(values.numpy().reshape(expected.shape), np.nan_to_num(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(14))
def test_every_window_is_the_reference_s(seed, tmp_path, whole):
    rng = np.random.default_rng(seed)
    rows, times = random_rows(rng), list(AXES.values())[seed % len(AXES)](STEPS + HORIZON_ROOM)
    frame = pd.DataFrame([{"id": series, "when": times[step], **row} for (series, step), row in rows.items()])
    data = frame = frame.sample(frac=1, random_state=seed)
    if seed >= len(AXES):
        frame.to_csv(data := tmp_path / "panel.csv", index=False)
    history, targets = int(rng.integers(1, 9)), ["y", "z"][: 1 + seed % 2]
    arguments = {
        "history": history,
        "horizon": int(rng.integers(1, 6)),
        "min_history": int(rng.integers(1, history + 1)),
        "gap": int(rng.integers(3)),
        "stride": int(rng.integers(1, 4)),
        "eval_stride": int(rng.integers(1, 4)),
        "val": 0.2,
        "test": 0.15,
        "scale_per_series": bool(rng.integers(2)),
    }
    target = targets if len(targets) > 1 else "y"
    module = TimeSeriesDataModule(data, "when", target, "id", known=["plan", "color"], static=["size"], **arguments)
    reference, names = Reference(rows, targets, arguments), module.feature_names
    assert names["future"] == ["plan", "color=<other>", *(f"color={color}" for color in COLORS)]
    assert names["past"][: len(targets)] == targets
    assert set(names["past"]) == {"y", "z", "seen", *names["future"]}
    for split in ("train", "val", "test"):
        batch, origins, windows = whole(module, split), list(reference.origins(split)), module.windows(split)
        assert windows["id"].tolist() == [series for series, _ in origins]
        expected = times[[origin for _, origin in origins]]
        is_local = seed >= len(AXES) and list(AXES)[seed % len(AXES)] == "days"  # offsets that vary name no zone
        assert windows["when"].tolist() == (expected.tz_localize(None) if is_local else expected).tolist()
        assert batch.target.shape[1:] == (arguments["horizon"], 2)[: len(targets)]
        decoded = module.decode(batch.target, batch.series)
        for row, (series, origin) in enumerate(origins):
            before, ahead = range(origin - history, origin), range(origin, origin + arguments["horizon"])
            assert_same(batch.past[row], batch.past_mask[row], reference.features(names["past"], series, before))
            assert_same(batch.future[row], batch.future_mask[row], reference.features(names["future"], series, ahead))
            assert_same(batch.target[row], batch.target_mask[row], reference.features(targets, series, ahead))
            first = min(step for one, step in rows if one == series)
            assert_same(batch.static[row], batch.static_mask[row], reference.features(["size"], series, [first]))
            assert batch.series[row] == (reference.seen.index(series) + 1 if series in reference.seen else 0)
            raw = [rows.get((series, step), {}).get(name, np.nan) for step in ahead for name in targets]
            got = np.where(batch.target_mask[row], decoded[row], np.nan)
            np.testing.assert_allclose(got.ravel(), raw, atol=1e-4)


def test_a_table_in_the_cache_gives_the_same_windows(shops, sales, tmp_path, whole, monkeypatch):
    frame = shops(3000).assign(kind=lambda it: np.where(it["price"] > 0, "up", "down"))
    frame.sample(frac=0.9, random_state=0).to_csv(path := tmp_path / "sales.csv", index=False)
    expected = vars(whole(sales(path, known=["kind"], batch_size=999), "val"))
    monkeypatch.setattr(store, "CELLS_IN_A_PART", 1)
    for _ in range(2):
        got = vars(whole(sales(path, known=["kind"], batch_size=999, cache=tmp_path / "cache"), "val"))
        assert got.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(got[name], values, atol=1e-5)
        assert len(list((tmp_path / "cache").rglob("past_mask"))) == 1
