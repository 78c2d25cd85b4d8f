"""Times as people write them give the right steps, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

from lightning_data_kit import DataError, TimeSeriesDataModule


def module_of(times, **arguments):
    columns = times if isinstance(times, dict) else {"t": times}
    frame = pd.DataFrame(columns).assign(y=lambda it: np.arange(len(it), dtype=float))
    time = [name for name in columns if name != "s"]
    defaults = {"history": 1, "horizon": 1, "val": None, "scale": None, "series": "s" if "s" in columns else None}
    return TimeSeriesDataModule(frame, time, "y", **defaults | arguments)


def dates(start, step, count=30, **arguments):
    return pd.date_range(start, periods=count, freq=step, **arguments)


HOURS = dates("2024-01-30", "h", 60)
AUTUMN = dates("2024-10-26 20:00", "30min", tz="Europe/Berlin")
SPRING = dates("2024-03-30 20:00", "h", tz="Europe/Berlin")
MONTHS = dates("2020-01-01", "MS")
WRITTEN = {
    "ISO hours": (HOURS.astype(str), {}, "1 hour", "2024-02-01 12:00"),
    "day first": (dates("2024-01-10", "D").strftime("%d.%m.%Y"), {}, "1 day", "2024-02-09"),
    "date and hour": ({"d": HOURS.strftime("%Y-%m-%d"), "h": HOURS.hour}, {}, "1 hour", "2024-02-01 12:00"),
    "date and clock": ({"d": HOURS.date, "h": HOURS.strftime("%H:%M")}, {}, "1 hour", "2024-02-01 12:00"),
    "date and time": ({"d": HOURS.date, "h": HOURS.time}, {}, "1 hour", "2024-02-01 12:00"),
    "hour 0 as a marker": ({"d": HOURS.date, "h": HOURS.hour}, {"missing": 0}, "1 hour", "2024-02-01 12:00"),
    "year and month": ({"Year": MONTHS.year, "Month": MONTHS.month}, {}, "1 month", "2022-07-01"),
    "year and quarter": ({"year": np.arange(8) // 4 + 2020, "quarter": [1, 2, 3, 4] * 2}, {}, "1 quarter", "2022"),
    "2020-01": (MONTHS.strftime("%Y-%m"), {}, "1 month", "2022-07-01"),
    "Jan 2020": (MONTHS.strftime("%b %Y"), {}, "1 month", "2022-07-01"),
    "202001": (MONTHS.year * 100 + MONTHS.month, {}, "1 month", "2022-07-01"),
    "20240131": (dates("2024-01-20", "D").strftime("%Y%m%d").astype(int), {}, "1 day", "2024-02-19"),
    "2024013023": (HOURS.strftime("%Y%m%d%H").astype(int), {}, "1 hour", "2024-02-01 12:00"),
    "2024013024": (HOURS.strftime("%Y%m%d%H").astype(int) + 1, {}, "1 hour", "2024-02-01 13:00"),
    "202401302330": (dates("2024-01-31 22:00", "10min").strftime("%Y%m%d%H%M"), {}, "10 minutes", "2024-02-01 03:00"),
    "20240130235930": (dates("2024-01-31 23:55", "30s").strftime("%Y%m%d%H%M%S"), {}, "30 seconds", "2024-02-01 00:10"),
    "2020Q1": (pd.period_range("2020Q1", periods=9, freq="Q").astype(str), {}, "1 quarter", "2022-04-01"),
    "2020M01": (MONTHS.strftime("%YM%m"), {}, "1 month", "2022-07-01"),
    "01/2020": (MONTHS.strftime("%m/%Y"), {}, "1 month", "2022-07-01"),
    "2020 JAN": (MONTHS.strftime("%Y %b").str.upper(), {}, "1 month", "2022-07-01"),
    "January-2020": (MONTHS.strftime("%B-%Y"), {}, "1 month", "2022-07-01"),
    "Jan-20": (MONTHS.strftime("%b-%y"), {}, "1 month", "2022-07-01"),
    "Jan-99": (dates("1999-01-01", "QS").strftime("%b-%y"), {}, "1 quarter", "2006-07-01"),
    "Jan-49": (
        dates("1949-01-01", "MS").strftime("%b-%y"),
        {"read_options": {"first_year": 1900}},
        "1 month",
        "1951-07",
    ),
    "2020-W53": (dates("2020-11-02", "7D").strftime("%G-W%V"), {}, "1 week", "2021-05-31"),
    "month names": ({"Year": MONTHS.year, "Month": MONTHS.strftime("%B")}, {}, "1 month", "2022-07-01"),
    "Q1": ({"year": np.arange(8) // 4 + 2020, "quarter": ["Q1", "Q2", "Q3", "Q4"] * 2}, {}, "1 quarter", "2022"),
    "periods": (pd.period_range("2020-01", periods=9, freq="M"), {}, "1 month", "2020-10-01"),
    "the 15th": (MONTHS + pd.Timedelta(days=14), {}, "1 month", "2022-07-15"),
    "month ends": (dates("2023-01-31", "ME", 13), {}, "1 month", "2024-02-29"),
    "last business days": (dates("2022-01-31", "BME", 24), {}, "1 month", "2024-01-31"),
    "years": (dates("2000-12-31", "YE", 9), {}, "1 year", "2009-12-31"),
    "four weeks": (dates("2024-01-01", "28D", 9), {}, "4 weeks", "2024-09-09"),
    "three days": (dates("2024-01-01", "3D"), {}, "3 days", "2024-03-31"),
    "business days": (dates("2024-01-01", "B"), {}, "1 business day", "2024-02-12"),
    "no Sundays": (dates("2024-01-01", pd.offsets.CDay(weekmask="1111110")), {}, "1 day (on Mon", "2024-02-05"),
    "milliseconds": (dates("2024-01-01", "10ms"), {}, "10 milliseconds", "2024-01-01 00:00:00.3"),
    "Unix time": (1_700_000_000 + 60 * np.arange(9), {"dates": ["t"]}, "1 minute", "2023-11-14 22:22:20"),
    "zoned": (AUTUMN, {}, "30 minutes in Europe/Berlin", "2024-10-27 10:00+01:00"),
    "offsets": (AUTUMN.astype(str), {}, "30 minutes in UTC", "2024-10-27 10:00+01:00"),
    "one offset": (SPRING[:4].astype(str), {}, "1 hour in +01:00", "2024-03-31 00:00+01:00"),
    "local autumn": (AUTUMN.tz_localize(None), {"timezone": "Europe/Berlin"}, "30 minutes", "2024-10-27 10:00+01:00"),
    "local spring": (SPRING.tz_localize(None), {"timezone": "Europe/Berlin"}, "1 hour", "2024-04-01 03:00+02:00"),
    "local days": (dates("2024-03-20", "D", tz="Europe/Berlin"), {}, "1 day", "2024-04-19 00:00+02:00"),
    "UTC days": (dates("2024-03-20", "D", tz="UTC").tz_convert("Europe/Berlin"), {}, "1 day", "2024-04-19 00:00Z"),
    "local shifts": (dates("2024-03-29", "6h").tz_localize("Europe/Berlin"), {}, "6 hours", "2024-04-05 12:00+02:00"),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_times_are_read_without_a_gap_and_go_on_past_the_end(name):
    times, arguments, step, following = WRITTEN[name]
    module = module_of(times, **arguments)
    assert f"steps of {step}" in str(module)
    assert "step" not in str(module).partition("missing")[2].partition("\n")[0]
    assert module.windows("predict").iloc[0, 0] == pd.Timestamp(following)


@pytest.mark.parametrize("start", ["2024-03-08", "2024-11-01"])
@pytest.mark.parametrize("step", ["1h", "15min"])
@pytest.mark.parametrize("by_end", [0, 1])
def test_intervals_may_be_named_by_their_end_and_days_be_in_any_order(start, step, by_end, whole):
    zone, length = "America/New_York", pd.Timedelta(step)
    starts = dates(start, step, 300, tz=zone)
    frame = pd.DataFrame({"t": starts.tz_localize(None) + by_end * length, "y": np.arange(300.0)})
    frame = frame.iloc[np.argsort(-starts.day_of_year, kind="stable")]
    module = TimeSeriesDataModule(frame, "t", "y", history=1, horizon=1, val=None, scale=None, timezone=zone)
    assert module.windows()["t"].tolist() == (starts[1:] + by_end * length).tolist()
    batch = whole(module)
    assert (batch.target[:, 0] - batch.past[:, 0, 0]).tolist() == [1] * 299


def test_the_skipped_hour_of_times_without_a_zone_is_masked():
    assert "missing      1 step" in str(module_of(SPRING.tz_localize(None)))


def test_a_holiday_among_business_days_is_masked_and_a_weekend_is_not(whole):
    batch = whole(module_of(dates("2024-01-01", "B").delete(6), history=7))
    assert batch.past_mask[0, :, 0].tolist() == [True] * 6 + [False]
    assert "missing      10 steps" in str(module_of(dates("2024-01-01", "B"), step="1D"))


def test_the_calendar_follows_the_local_clock_past_the_end(whole):
    module = module_of(SPRING[:5], calendar=True, horizon=3)
    assert module.feature_names["future"][:2] == ["day_sin", "day_cos"]
    sine, cosine = whole(module, "predict").future[0, :, :2].numpy().T
    np.testing.assert_allclose(np.arctan2(sine, cosine) / (2 * np.pi) * 24, [1, 3, 4], atol=1e-4)


@pytest.mark.parametrize(
    ("times", "arguments", "message"),
    [
        (AUTUMN.tz_localize(None), {}, r"(?s)2024-10-27 02:00:00: row 12 and row 14.*timezone="),
        (AUTUMN.tz_localize(None)[::-1], {"timezone": "Europe/Berlin"}, "only the order of the rows"),
        (dates("2024-03-31", "h"), {"timezone": "Europe/Berlin"}, r"(?s)exist in Europe/Berlin.*row 2:"),
        (HOURS.normalize(), {}, r"series=.*time=\['date', 'hour'\]"),
        (HOURS.insert(9, "2024-01-30 08:20"), {}, r"(?s)steps of 1 hour apart.*row 9\n"),
        (HOURS.insert(0, "1924-01-30"), {}, r"no row between 1924-01-30 00:00:00 \(row 0\) and 2024"),
        (dates("2024-01-01", "D"), {"step": "B"}, r"(?s)1 business day.*row 5\n  row 6"),
        (dates("2024-01-01", "D", 60), {"step": "1M"}, "one row for each step of 1 month"),
        (HOURS, {"step": 1}, "holds dates"),
        (range(9), {"step": "1h"}, "holds numbers"),
        (range(9), {"calendar": True}, "needs dates"),
        (range(9), {"timezone": "UTC"}, "is for dates"),
        ([202351, 202352, 202401], {}, "years and weeks"),
        ([20233, 20234, 20241], {}, "years and quarters"),
        ([2023364, 2023365, 2024001], {}, "days of the year"),
        ([240130, 240131, 240201], {}, "dates like YYMMDD"),
        ([30012024, 31012024, 1022024], {}, "DDMMYYYY"),
        ([1302024, 1312024, 2012024], {}, "MMDDYYYY"),
        ([0.1, 0.2, 0.3], {}, "whole numbers"),
        ([1, None, 3], {}, r"(?s)a time in every row.*row 1"),
        (["2024-01-01", "soon", "2024-01-03"], {}, "row 1: 'soon'"),
        (["2024-01-01 01:00Z", "2024-01-01 02:00"], {}, "offset in every row or in none"),
        (MONTHS.strftime("%d/%m/%Y"), {}, "dayfirst"),
        ({"d": HOURS.date, "h": range(60)}, {}, "an hour from 0 to 24"),
        ({"year": [2020] * 3, "week": [1, 2, 3]}, {}, "Join any others"),
        ({"t": [0, 7, 14, 21, 1, 8, 15, 22], "s": [0] * 4 + [1] * 4}, {}, "most often 7 such steps apart"),
        ({"t": range(4), "s": ["a", "a", None, "b"]}, {}, r"(?s)series' name in every row.*row 2"),
        (dates("2023-01-01", "D", 365).strftime("%b-%d"), {}, "row 0: 'Jan-01'"),
        (dates("2023-01-03", "7D", 52).strftime("%b-%d"), {}, "row 0: 'Jan-03'"),
        (dates("2023-01-01", "D", 20).strftime("%b-%d"), {}, "row 0: 'Jan-01'"),
        (dates("1949-01-01", "MS").strftime("%b-%y"), {}, "century is unclear"),
        (["2021-W52", "2021-W53", "2022-W01"], {}, "row 1: '2021-W53'"),
        (["12/2020", "13/2020", "01/2021"], {}, "row 1: '13/2020'"),
        ({"year": [2020] * 3, "month": ["Jan", "02", "Total"]}, {}, r"English names.*\n  row 2"),
        ([5, 5], {}, "the same time"),
    ],
)
def test_times_that_cannot_be_steps_are_refused_by_cause(times, arguments, message):
    with pytest.raises(DataError, match=message):
        module_of(times, **arguments).setup()


def test_a_repeated_time_is_named_with_its_series_and_lines(shops, sales, tmp_path):
    frame = shops()
    pd.concat([frame, frame[5:6]]).to_csv(path := tmp_path / "sales.csv", index=False)
    with pytest.raises(DataError, match=r"2024-01-03 of shop=b: \S*sales.csv\D+7 and \S*sales.csv\D+122"):
        sales(path).setup()


def test_time_and_series_may_be_the_index(shops, sales):
    assert sales(shops().set_index(["shop", "day"])).windows().equals(sales(shops()).windows())


@pytest.mark.parametrize("name", [None, "y"])
def test_a_pandas_series_with_an_unnamed_index_is_a_table(name):
    module = TimeSeriesDataModule(pd.Series(range(30), MONTHS, name=name), "index", "y", history=2, horizon=1)
    assert module.windows("predict")["index"].tolist() == [pd.Timestamp("2022-07-01")]


@pytest.mark.parametrize(
    ("first", "step"), [(20000, 10), (20001, 1), (230101, 1), (2024010100, 60), (1_900_000_000, 1)]
)
def test_step_numbers_with_a_hole_are_not_taken_for_dates(first, step):
    numbers = first + step * np.delete(np.arange(200), 50)
    assert module_of(numbers).windows("predict")["t"].tolist() == [first + 200 * step]
