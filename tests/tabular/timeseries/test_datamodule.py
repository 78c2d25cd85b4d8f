import functools
import json
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch

from examples import forecast
from lightning_data_kit import DataError, PredictionWriter, ResumeError, TimeSeriesDataModule
from lightning_data_kit.cli import main
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import quiet_trainer


class NextDays(pl.LightningModule):
    """Goes on in a straight line, which is exact for `shops`, and notes the targets that it gets."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {"train": set(), "scored": set()}

    def note(self, role, batch):
        self.seen[role] |= set(self.trainer.datamodule.decode(batch.target, batch.series).round().ravel())
        return self.weight.square()

    def training_step(self, batch):
        return self.note("train", batch)

    def validation_step(self, batch):
        self.note("scored", batch)

    test_step = validation_step

    def predict_step(self, batch):
        last, slope = batch.past[:, -1, :1], batch.past[:, -1, :1] - batch.past[:, -2, :1]
        return last + slope * torch.arange(1, 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def days(module, split):
    """Return the first and the last day of a split's targets, from 0."""
    firsts = (module.windows(split)["day"] - pd.Timestamp("2024-01-01")).dt.days
    return firsts.min(), firsts.max() + module.horizon - 1


def restored(module, state):
    module.load_state_dict(json.loads(json.dumps(state)))
    return module


def noisy(window):
    return {**window, "past": window["past"] + torch.randn(())}


def test_the_contract(shops, tmp_path):
    frame = shops(20, list("abcd")).drop(index=[13, 30]).assign(mood=lambda it: np.where(it["price"] > 0, "up", "no"))
    frame.to_csv(path := tmp_path / "sales.csv", index=False)
    arguments = {"history": 3, "horizon": 2, "test": 0.2, "predict": True, "calendar": True, "min_history": 2}
    make = functools.partial(TimeSeriesDataModule, path, "day", "sales", "shop", **arguments)
    check_datamodule(make, world_sizes=(2,))
    check_datamodule(functools.partial(make, train_transforms=noisy, encode="codes"), world_sizes=())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, {"train": (5, 47), "val": (48, 59)}),
        ({"val": None}, {"train": (5, 59)}),
        ({"val": 0.1, "test": 0.2, "gap": 4}, {"train": (5, 37), "val": (42, 47), "test": (48, 59)}),
        ({"val": "2024-02-01", "test": pd.Timestamp("2024-02-20")}, {"train": (5, 30), "val": (31, 49)}),
        ({"val": None, "test": "2024-02-01 12:00", "gap": 1}, {"train": (5, 30), "test": (32, 59)}),
        ({"val": 0.5, "folds": 3, "fold": 1, "gap": 2}, {"train": (5, 37), "val": (40, 49)}),
    ],
)
def test_splits_are_stretches_of_time(shops, sales, arguments, expected):
    module = sales(shops(), **arguments)
    assert {split: days(module, split) for split in expected} == expected


def test_a_split_of_numbered_steps_starts_at_a_number(shops, sales):
    module = sales(shops().assign(day=np.arange(120) // 2 * 10), val=400, test=505)
    assert [module.windows(split)["day"].min() for split in ("val", "test")] == [400, 510]


def test_each_fold_rolls_forward_with_its_own_scale(shops, sales):
    folds = list(sales(shops(names="a"), val=0.5, folds=3).each_fold())
    assert [days(fold, "val") for fold in folds] == [(30, 39), (40, 49), (50, 59)]
    assert [fold.decode([0.0]).item() for fold in folds] == [14.5, 19.5, 24.5]


@pytest.mark.parametrize("scale", ["standard", "robust"])
def test_nothing_after_the_training_time_changes_a_training_batch(shops, sales, whole, scale):
    frame = shops().assign(mood=lambda it: np.where(it["price"] > 0, "up", "down"))
    changed = pd.concat([frame, shops(names="c")[50:]], ignore_index=True)
    changed.loc[changed["day"] >= "2024-02-16", ["sales", "price", "mood"]] = 1e6, -1e6, "new"
    arguments = {"known": ["price"], "gap": 2, "scale": scale, "scale_per_series": True}
    one, other = (vars(whole(sales(data, **arguments))) for data in (frame, changed))
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_codes_and_several_series_columns(shops, sales, whole):
    frame = pd.concat([shops().assign(item=item) for item in (10, 9)], ignore_index=True)
    frame["mood"] = np.where(frame["day"].dt.day == 2, None, np.where(frame["day"].dt.day == 1, "down", "up"))
    module = sales(frame, series=["shop", "item"], static=["shop"], known=["mood"], encode="codes")
    batch = whole(module)
    assert module.cardinalities == {"past": {"mood": 3}, "future": {"mood": 3}, "static": {"shop": 3}}
    assert module.windows()[["shop", "item"]].drop_duplicates().to_numpy().tolist()[:3] == [
        ["a", 9],
        ["a", 10],
        ["b", 9],
    ]
    assert (module.num_series, batch.series.unique().tolist(), module.num_future) == (5, [1, 2, 3, 4], 0)
    assert batch.past_categorical[0, :, 0].tolist() == [1, 0, 2, 2, 2]
    assert torch.equal(batch.static_categorical[:, 0], (batch.series + 1) // 2)


def test_a_balanced_sampler_evens_out_the_series(shops, sales, whole):
    frame = pd.concat([shops(200, "a"), shops(20, "b")])
    assert whole(sales(frame, sampler="balanced")).series.float().mean() == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"known": ["Sales"]}, "in both target and known"),
        ({"known": ["prize"]}, "Did you mean 'price'"),
        ({"static": ["price"]}, "changes within shop=a: see row 0 and row"),
        ({"target": "shop", "series": None}, "must be numbers"),
        ({"history": 50}, "train split has no window: it has 48 steps and needs 53"),
        ({"val": 0.02}, "val split has no window: it has 1 step and needs 3"),
        ({"test": "2030-01-01"}, "test split has no window"),
        ({"val": "val.csv"}, "list it in data"),
        ({"val": "02/03/2024"}, "a date like"),
        ({"val": 30}, "a date like"),
        ({"val": [1, 2]}, "must be a fraction"),
        ({"val": None, "folds": 3}, "needs a val"),
        ({"group_by": "shop"}, "split by time"),
        ({"val_sets": {"late": "2024-02-20"}}, "take no val_sets"),
        ({"horizon": 0}, "horizon=0"),
        ({"min_history": 6}, "at most history"),
        ({"step": "daily"}, "text like"),
        ({"timezone": "Berlin"}, "is unknown"),
        ({"batch_size": 0}, "batch_size=0"),
    ],
)
def test_wrong_arguments_are_named(shops, sales, arguments, message):
    with pytest.raises(DataError, match=message):
        module = sales(shops(), **arguments)
        module.setup()
        module.batch_at(0, 0)


def test_rows_appended_after_a_checkpoint_are_held_out_and_no_trained_target_is_scored(shops, sales, tmp_path):
    shops().to_csv(path := tmp_path / "sales.csv", index=False)
    model, trainer = NextDays(), quiet_trainer(max_epochs=1)
    trainer.fit(model, sales(path, test=0.1))
    trainer.save_checkpoint(checkpoint := tmp_path / "model.ckpt")
    shops(100).to_csv(path, index=False)
    trainer = quiet_trainer(max_epochs=2)
    trainer.fit(model, module := sales(path, test=0.1), ckpt_path=checkpoint)
    trainer.test(model, TimeSeriesDataModule.load_from_checkpoint(checkpoint), verbose=False)
    assert {it % 1000 for it in model.seen["train"]} == set(range(5, 42))
    assert {it % 1000 for it in model.seen["scored"]} == set(range(42, 100))
    assert "They keep their times (test from 2024-02-24, val from 2024-02-12)" in str(module)


def test_rows_put_before_the_data_do_not_move_the_cut_into_trained_time(shops, sales):
    state = sales(shops(100)[160:]).state_dict()
    assert days(sales(shops(100)), "val") == (80, 99)
    assert days(restored(sales(shops(100)), state), "val") == (96, 99)


def test_held_out_time_may_move_later_but_never_into_what_was_trained_on(shops, sales):
    first = sales(shops(), val=None).state_dict()
    with pytest.raises(ResumeError, match=r"(?s)val: saved None, now 0.5.*pass val='2024-03-01' or later"):
        restored(sales(shops(100), val=0.5), first).batch_at(0, 0)
    assert days(restored(sales(shops(100), val="2024-03-01"), first), "val") == (60, 99)
    resumed = restored(sales(shops(100), val=None), first)
    assert days(resumed, "train") == (5, 99)
    second = resumed.state_dict()
    with pytest.raises(ResumeError, match="pass test='2024-04-10' or later"):
        restored(sales(shops(120), val=None, test="2024-03-01"), second).indices("test")


def test_a_date_that_is_set_after_a_fit_cannot_hold_out_trained_time(shops, sales):
    trainer, model, module = quiet_trainer(max_epochs=1), NextDays(), sales(shops(), val=None)
    trainer.fit(model, module)
    module.test = "2024-02-01"
    with pytest.raises(ResumeError, match="trained on the time before 2024-03-01"):
        trainer.test(model, module)


def test_a_state_for_other_columns_steps_or_releases_is_refused(shops, sales):
    state = sales(shops()).state_dict()
    with pytest.raises(ResumeError, match=r"known: saved \[\], now \['price'\]"):
        restored(sales(shops(), known=["price"]), state)
    with pytest.raises(ResumeError, match=r"steps of 1 day, but .* has steps of 1 week"):
        restored(sales(shops(700).query("day.dt.day_of_week == 0")), state).batch_at(0, 0)
    state["learned"]["series"]["version"] += 1
    with pytest.raises(ResumeError, match="Upgrade"):
        restored(sales(shops()), state)


def test_a_state_of_format_1_opens(shops, sales, whole):
    state = json.loads(Path(__file__).with_name("state-v1.json").read_text())
    frame = shops(90).assign(sales=lambda it: it["sales"] + 10)
    module = restored(sales(frame, known=["price"], calendar=True, scale_per_series=True), state)
    assert days(module, "val") == (48, 89)
    assert whole(module, "val").target[0, 0] == pytest.approx((58 - 23.5) / np.arange(48).std())


@pytest.mark.parametrize("source", ["nothing", "trailing rows", "future rows", "own history"])
def test_forecasts_are_written_past_the_end_in_the_file_s_units(shops, sales, tmp_path, source):
    ahead = shops(63)[120:]
    with_future = pd.concat([shops(), ahead.drop(columns="sales")])
    data, arguments = {
        "nothing": (shops(), {}),
        "trailing rows": (with_future, {"known": ["price"]}),
        "future rows": (shops(), {"known": ["price"], "predict": ahead.drop(columns="sales")}),
        "own history": (shops(40), {"known": ["price"], "predict": with_future[100:]}),
    }[source]
    module = sales(data, scale_per_series=True, batch_size=1, **arguments)
    outputs = quiet_trainer(callbacks=PredictionWriter(path := tmp_path / "out.csv")).predict(NextDays(), module)
    expected = ahead.sort_values(["shop", "day"])
    for written in (pd.read_csv(path, parse_dates=["day"]), module.forecasts(outputs)):
        assert list(written) == ["shop", "day", "predicted_sales"]
        assert written[["shop", "day"]].to_numpy().tolist() == expected[["shop", "day"]].to_numpy().tolist()
        np.testing.assert_allclose(written["predicted_sales"], expected["sales"], atol=1e-3)
    for batch, (_, own) in zip(module.predict_dataloader(), expected.groupby("shop"), strict=True):
        assert batch.target is None
        assert source == "nothing" or np.corrcoef(batch.future.ravel(), own["price"])[0, 1] > 0.9999


def test_prediction_from_a_checkpoint_needs_no_training_data(shops, sales, tmp_path):
    shops().to_csv(path := tmp_path / "sales.csv", index=False)
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(NextDays(), sales(path, scale_per_series=True, val=pd.Timestamp("2024-02-10")))
    trainer.save_checkpoint(checkpoint := tmp_path / "model.ckpt")
    path.unlink()
    recent = shops(90, ["new", "b"])[-4:]
    module = TimeSeriesDataModule.load_from_checkpoint(checkpoint, predict=recent)
    (batch,) = module.predict_dataloader()
    assert (batch.series.tolist(), batch.past_mask[:, :, 0].sum(1).tolist()) == ([2, 0], [2, 2])
    forecasts = module.forecasts(trainer.predict(NextDays(), module))
    np.testing.assert_allclose(forecasts["predicted_sales"], [1090, 1091, 1092, 90, 91, 92], atol=0.01)


def test_known_columns_must_reach_over_the_horizon_unless_the_series_has_ended(shops, sales, summary):
    with pytest.raises(DataError, match="shop=a: 2024-03-01 to 2024-03-03"):
        sales(pd.concat([shops(), shops(62)[120:].drop(columns="sales")]), known=["price"]).setup("predict")
    frame = pd.concat([shops(), shops(30, "c")])
    assert sales(frame).windows("predict")["day"].astype(str).tolist() == ["2024-03-01", "2024-03-01", "2024-01-31"]
    module = sales(frame, known=["price"], predict=shops(63, "abc")[180:].query("shop != 'c'").drop(columns="sales"))
    assert module.windows("predict")["shop"].tolist() == ["a", "b"]
    assert "1 series (shop=c): no row in predict" in summary()
    module = sales(pd.concat([frame, shops(63)[120:].drop(columns="sales")]), known=["price"])
    assert module.windows("predict")["shop"].tolist() == ["a", "b"]
    assert "1 series (shop=c): ended early" in summary()


def test_future_rows_must_follow_the_history_and_hold_the_known_values(shops, sales):
    with pytest.raises(DataError, match="just before its rows"):
        sales(shops(), predict=shops(73)[140:].drop(columns="sales")).setup("predict")
    with pytest.raises(DataError, match="empty in all rows of the horizon"):
        sales(shops(), known=["price"], predict=shops(63)[120:].assign(sales=None, price=None)).setup("predict")


def test_a_known_column_that_is_mostly_empty_may_be_so_over_the_horizon(shops, sales, whole):
    frame = shops(63).assign(holiday=lambda it: np.where(it["day"].dt.day == 15, "fair", None))
    frame.loc[120:, "sales"] = np.nan
    module = sales(frame, known=["holiday"])
    assert whole(module, "predict").future.count_nonzero() == 0
    assert "future       6 rows after the last target" in str(module)
    assert "missing" not in str(module)


def test_placeholders_in_future_rows_are_not_taken_for_history(shops, sales):
    with pytest.raises(DataError, match=r"Every target .* is 0.*empty their targets"):
        sales(shops(), predict=shops(63)[120:].assign(sales=0)).setup("predict")
    assert len(sales(shops(), predict=shops(10).assign(sales=0)).windows("predict")) == 2


def test_the_summary_names_stale_forecasts_and_categories_that_differ_in_case(shops, sales):
    frame = pd.concat([shops(), shops(30, "c")]).assign(sky=["sun", "Sun", "rain"] * 50)
    text = str(sales(frame, predict=True))
    assert "ended early  1 series (shop=c)" in text
    assert "case matters sky" in text


@pytest.mark.parametrize(
    ("trained", "saved_again", "codes"),
    [
        (["007", "010"], [7, 10], [1, 2]),
        (["007", "A1"], ["7", "a1"], [1, 2]),
        (["007", "A1"], ["007", "7"], [1, 0]),
        (["007", "07"], ["7", "8"], [0, 0]),
    ],
)
def test_a_series_keeps_its_code_when_a_spreadsheet_respells_it(shops, sales, whole, trained, saved_again, codes):
    first, second = (sales(shops(names=names), scale_per_series=True) for names in (trained, saved_again))
    first.setup("fit")
    second.load_state_dict(first.state_dict())
    assert whole(second, "predict").series.tolist() == codes


def test_fewer_series_than_ranks_are_forecast_on_every_rank_and_written_once(shops, sales, tmp_path):
    def forecast():
        module, writer = sales(shops(names="a")), PredictionWriter(tmp_path / "forecasts.csv")
        outputs = quiet_trainer(devices=2, callbacks=[writer]).predict(NextDays(), datamodule=module)
        return module.forecasts(outputs)["predicted_sales"].round().tolist()

    assert run_ranks(forecast, 2, timeout=100) == [[60, 61, 62]] * 2
    assert pd.read_csv(tmp_path / "forecasts.csv")["predicted_sales"].round().tolist() == [60, 61, 62]
    loader = sales(shops(), batch_size=1).loader("predict", rank=2, world_size=3)
    assert [batch.series.tolist() for batch in loader] == [[1], [2]]
    assert loader.batch_at(0, 1).series.tolist() == [2]


def test_forecasts_of_several_targets_quantiles_and_dicts(shops, sales):
    module = sales(shops(), target=["sales", "price"], scale_per_series=True)
    batch = next(iter(module.val_dataloader()))
    frame = module.forecasts(batch.target[..., None].expand(-1, -1, -1, 2), "val", batch.ids).merge(shops())
    np.testing.assert_allclose(frame[["predicted_sales_1", "predicted_price_0"]], frame[["sales", "price"]], atol=1e-3)
    assert (
        module.forecasts([{"own": torch.ones(1, 3)}, {"own": torch.zeros(1, 3)}])["own"].tolist() == [1] * 3 + [0] * 3
    )
    assert module.forecasts({"own": torch.ones(2, 3)})["own"].tolist() == [1] * 6
    with pytest.raises(DataError, match=r"shaped like target, \[2, 3, ...\]"):
        module.forecasts(torch.ones(2, 4, 2))
    with pytest.raises(DataError, match=r"batch\.series"):
        module.decode(batch.target)


def test_the_summary_and_the_check_name_short_sparse_and_new_series_and_giveaways(shops, sales):
    sparse = shops(names="d").query("day.dt.day % 3 == 0")
    frame = pd.concat([shops(), shops(7, "c"), sparse, shops(names="e")[50:]]).assign(half=lambda it: it["sales"] / 2)
    module = sales(frame, known=["half", "price"])
    assert "too short    1 series (shop=c) with under 8 steps" in str(module)
    assert "untrained    1 series (shop=e)" in str(module)
    found = {it.kind: [place.text for place in it.places] for it in module.check().findings}
    assert found == {
        "short_series": ["shop=c"],
        "sparse_series": ["shop=d"],
        "unseen_series": ["shop=e"],
        "giveaway": ["column 'half' of The table"],
    }
    assert not sales(shops(), known=["price"]).check().findings
    assert "repeated" in sales(pd.concat([frame, frame[:1]])).check().findings[0].advice


@pytest.mark.parametrize("parts_in_memory", [0, 4])
def test_the_check_lists_every_fault_and_a_run_still_stops(shops, sales, tmp_path, monkeypatch, parts_in_memory):
    monkeypatch.setattr("lightning_data_kit.tabular.store.PARTS_IN_MEMORY", parts_in_memory)
    frame = pd.concat([shops(), shops(7, "c")], ignore_index=True).astype(str).assign(town=lambda it: it["shop"])
    frame.loc[len(frame)] = frame.loc[50]
    planted = [(0, "day", "soon"), (3, "shop", ""), (5, "sales", "x"), (7, "price", "y"), (9, "price", "z")]
    for row, column, cell in [*planted, (20, "day", "2024-01-11 13:00"), (30, "town", "b")]:
        frame.loc[row, column] = cell
    frame.to_csv(path := tmp_path / "sales.csv", index=False)
    module = sales(path, static=["town"])
    findings = module.check().findings
    assert [(it.kind, it.count) for it in findings] == [
        *[("refused", 1)] * 5,
        ("refused", 2),
        ("refused", 1),
        ("short_series", 1),
    ]
    for finding, line in zip(findings, (2, 22, 129, 5, 7, 9, 32), strict=False):
        assert f"line {line}" in finding.advice
    with pytest.raises(DataError, match="line 5"):
        module.setup("fit")


@pytest.mark.parametrize(
    "times",
    [
        {"t": [*range(1, 30), None]},
        {"t": [*range(20240101, 20240130), 20240199]},
        {"year": [2024] * 30, "month": ["Jan"] * 29 + ["Jam"], "day": range(1, 31)},
        {"t": ["2024-01-01"] * 30, "hour": [*np.arange(29) / 2, 77]},
        {"t": [*pd.date_range("2024-01-01", periods=29, tz="UTC").astype(str), "2024-01-30 00:00:00"]},
    ],
)
def test_the_check_reads_past_a_bad_time_in_any_form(times):
    frame = pd.DataFrame({**times, "y": np.arange(30.0), "x": ["oops", *map(str, range(29))]})
    findings = TimeSeriesDataModule(frame, list(times), "y", history=3, horizon=1).check().findings
    assert [it.count for it in findings] == [1, 1]
    assert "'x'" in findings[1].summary


def test_the_check_lists_the_faults_of_future_rows_too(shops, sales):
    future = shops(63)[120:].drop(columns="sales").astype(str)
    future.iloc[1, 2] = "cheap"
    frame = shops().astype(str)
    frame.loc[4, "sales"] = "x"
    findings = sales(frame, known=["price"], predict=future).check().findings
    assert [(it.split, it.count) for it in findings] == [("train", 1), ("predict", 1)]


def test_a_preview_plots_the_windows_of_a_batch(shops, sales):
    module = sales(shops(), batch_size=2)
    picture = module.preview("val")
    assert picture.info["text"].splitlines()[1] == "sales of shop=a, horizon from 2024-02-19"
    colors = [{color for _, color in it.getcolors(1 << 16)} for it in (picture, module.preview("predict"))]
    assert (217, 95, 2) in colors[0] - colors[1]
    titles = sales(shops(120), batch_size=64).preview("val").info["text"]
    assert titles.count("shop=a") == titles.count("shop=b") == 6


def test_the_command_finds_the_class_and_reads_a_date_from_yaml(shops, tmp_path, capsys):
    shops().to_csv(path := tmp_path / "sales.csv", index=False)
    arguments = f"data: {path}, time: day, target: sales, series: shop, history: 5, horizon: 3, val: 2024-02-21"
    (config := tmp_path / "config.yaml").write_text(f"data: {{{arguments}, known: [price]}}")
    assert main(["check", "--config", str(config)]) == 0
    assert "TimeSeriesDataModule: 88 train, 14 val" in capsys.readouterr().out


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])
    config = Path(forecast.__file__).with_suffix(".yaml")
    quiet = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    return lambda *more: forecast.main(["fit", f"--config={config}", *quiet, *more])


def test_the_example_beats_the_seasonal_naive_forecast(run_example, real_data):
    Path("hour.csv").symlink_to(real_data / "tables/hour.csv")
    trainer = run_example().trainer
    errors = {name: value.item() for name, value in trainer.callback_metrics.items()}
    print(errors)
    assert errors["error"] < 0.9 * min(errors["day_before"], errors["week_before"])


def test_the_example_runs_from_yaml_and_its_checkpoint_rebuilds_the_datamodule(run_example):
    times = pd.date_range("2011-01-01", periods=24 * 30, freq="h")
    columns = dict.fromkeys(["instant", "casual", "registered", "workingday", "holiday", "temp"], 1)
    pd.DataFrame({"dteday": times.date, "hr": times.hour, "cnt": times.hour, **columns}).to_csv("hour.csv", index=False)
    cli = run_example("--trainer.max_epochs=1", "--data.val=2011-01-25")
    cli.trainer.save_checkpoint("model.ckpt")
    assert TimeSeriesDataModule.load_from_checkpoint("model.ckpt").windows("val").equals(cli.datamodule.windows("val"))


@pytest.mark.parametrize("scale", ["standard", "robust"])
def test_covariates_are_scaled_by_their_values_alone_and_a_flag_is_not_zero(scale):
    readings = np.where(np.arange(400) % 10 == 0, np.tile([3.0] * 10 + [7.0] * 10, 20), np.nan)
    frame = pd.DataFrame({"t": range(400), "y": 1.0, "sensor": readings, "promotion": [1, None, None, None] * 100})
    module = TimeSeriesDataModule(frame, "t", "y", history=20, horizon=1, val=None, scale=scale)
    _, sensor, promotion = module.batch_at(0, 0).past.unbind(-1)
    assert sensor.unique().tolist() == ([-1, 0, 1] if scale == "standard" else [-0.5, 0, 0.5])
    assert promotion.unique().tolist() == [0, 1]
