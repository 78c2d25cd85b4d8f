import numpy as np
import pandas as pd
import pytest

from lightning_data_kit import LanguageModelDataModule, TabularDataModule, TextDataModule


def table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(50, 10, (rows, 5)).round(3), columns=list("abcde"))
    frame["town"], frame["id"] = rng.choice(["Oslo", "Lima", "Pune"], rows), np.arange(rows) + seed * rows
    frame["y"] = np.where(frame.a + rng.normal(0, 5, rows) > 50, "yes", "no")
    return frame


def sentences(count, seed=0, words=20):
    return [" ".join(f"w{n}" for n in row) for row in np.random.default_rng(seed).integers(0, 3000, (count, words))]


def test_clean_tables(found):
    report = TabularDataModule(table(), "y", test=0.1, predict=table(seed=1).drop(columns="y")).check()
    assert not report.findings and report.samples == {"train": 280, "val": 80, "test": 40, "predict": 400}
    assert (
        np.sum(list(report.classes.counts.values()), axis=0).tolist()
        == table().y.value_counts()[["no", "yes"]].tolist()
    )
    few_values = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (2000, 7)), columns=list("abcdefy"))
    assert not found(TabularDataModule(few_values, "y"))
    assert not found(TabularDataModule(table().assign(y=[1, 1] + [0] * 398), "y", val=None))


def test_copied_rows_are_named_by_line(tmp_path, found):
    train, val = table(), table(50, seed=20)
    val.iloc[[3, 4]] = train.iloc[[7, 8]].assign(id=[5000, 5001])
    val.loc[3, "town"], val.loc[4, "b"] = val.town[3].upper(), 1.0
    train.to_csv(tmp_path / "train.csv", index=False)
    val[val.columns[::-1]].to_csv(tmp_path / "val.csv", index=False)
    findings = found(TabularDataModule(tmp_path / "train.csv", "y", val=tmp_path / "val.csv"))
    assert {kind: (it.severity, [place.text for place in it.places]) for kind, it in findings.items()} == {
        "leak": ("error", ["val.csv line 5 and train.csv line 9"]),
        "near_leak": ("warning", ["val.csv line 6 and train.csv line 10"]),
    }


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"paid": lambda it: it.y.map({"yes": "A", "no": "B"})}, "'paid'"),
        ({"score": lambda it: (it.y == "yes") + it.b / 1000}, "'score'"),
        ({"refund": lambda it: it.b.where(it.y == "yes")}, "'refund'"),
        ({"y": lambda it: np.exp(it.c / 10)}, "'c'"),
        ({"y": lambda it: it.c + 2 * it.d}, "'c', 'd'"),
    ],
)
def test_a_column_that_gives_the_target_away(found, columns, names):
    finding = found(TabularDataModule(table().assign(**columns), "y", encode="one_hot"))["giveaway"]
    assert finding.summary.endswith(f"read off {names}")


def test_copied_rows_of_only_two_measurements(found):
    points = pd.DataFrame(np.random.default_rng(0).random((500, 2)), columns=["a", "b"]).assign(y=[0, 1] * 250)
    assert found(TabularDataModule(points, "y", val=points[:100]))["leak"].count == 100
    assert not found(TabularDataModule(points.round(2), "y"))


def test_a_bad_cell_is_a_finding(tmp_path, found):
    frame = table().astype({"a": object})
    frame.loc[5, "a"] = "1..2"
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert "t.csv line 7" in found(TabularDataModule(tmp_path / "t.csv", "y"))["refused"].advice


@pytest.mark.parametrize("arguments", [{}, {"encode": "one_hot", "scale": "robust"}])
def test_preview_decodes_rows(arguments):
    frame = table().assign(day=pd.date_range("2020-01-01", periods=400), b=lambda it: it.b.where(it.index % 2 == 0))
    module = TabularDataModule(frame, "y", batch_size=8, **arguments)
    lines = module.preview(epoch=1, step=2).info["text"].splitlines()[1:]
    for line, (index, row) in zip(lines, frame.iloc[module.batch_at(1, 2).ids].iterrows(), strict=True):
        assert line.split()[:3] == [str(index), row.y, f"{row.a:g}"]
        assert row.town in line and str(row.day.date()) in line and ("missing" in line) == bool(index % 2)


def test_texts(tmp_path, found):
    train, val = ["thanks"] * 30 + sentences(300), ["thanks", *sentences(40, seed=1)]

    def module():
        for name, texts in (("train", train), ("val", val)):
            pd.DataFrame({"text": texts, "y": np.arange(len(texts)) % 2}).to_csv(tmp_path / f"{name}.csv", index=False)
        return TextDataModule(tmp_path / "train.csv", "text", "y", val=tmp_path / "val.csv")

    report = module().check()
    assert not report.findings and report.classes.counts == {"train": [165, 165], "val": [21, 20]}
    assert [report.histograms[0].counts["val"][end] for end in (0, -1)] == [1, 40]
    val[1:4] = train[40].upper().replace(" ", "  "), train[41].replace(train[41].split()[9], "new"), ""
    findings = found(module())
    assert {kind: it.ids for kind, it in findings.items()} == {
        "leak": [1],
        "near_leak": [2],
        "empty_text": [3],
        "conflicting_labels": [1],
    }
    assert all(line in findings["near_leak"].places[0].text for line in ("val.csv line 4", "train.csv line 43"))


def test_preview_decodes_tokens():
    frame = pd.DataFrame({"text": ["Good film!", "bad"] * 2, "y": ["up", "down"] * 2})
    lines = TextDataModule(frame, "text", "y", val=None, shuffle=False).preview().info["text"].splitlines()
    assert [" ".join(line.split()) for line in lines[1:3]] == ["0 up 3 good film !", "1 down 1 + 2 padding bad"]


def test_a_passage_in_two_splits_at_another_offset(tmp_path, found):
    train, val = sentences(200), sentences(50, seed=1)

    def module():
        for name, lines in (("train", train), ("val", val)):
            (tmp_path / name).write_text("\n".join(lines))
        return LanguageModelDataModule(tmp_path / "train", 100, val=tmp_path / "val", batch_size=2)

    assert not found(module())
    val[20:35] = train[77:92]  # tokens 420 to 735
    assert {5, 6} <= set(found(module())["leak"].ids) <= {4, 5, 6, 7}
    assert module().preview("val").info["text"].count("<eos>") >= 8


def test_real_tables_and_text(real_data, found):
    assert not found(TabularDataModule(real_data / "tables/titanic-train.csv", "Survived"))
    assert list(found(TabularDataModule(real_data / "tables/hour.csv", "cnt"))) == ["giveaway"]
    assert not found(LanguageModelDataModule(real_data / "text/wikitext-2/valid.txt", 35))


@pytest.mark.parametrize("arguments", [{"drop": ["town"]}, {"group_by": "town", "test": 0.3}])
def test_a_separate_split_may_lack_a_column_that_is_left_out(arguments):
    assert TabularDataModule(table(), "y", val=table(seed=1).drop(columns="town"), **arguments).check().ok
