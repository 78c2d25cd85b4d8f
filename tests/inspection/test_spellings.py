import ast
import re

import numpy as np
import pandas as pd
import PIL.Image
import pytest

import lightning_data_kit as ldk

LABELS = ["Car", "BUS"] + ["car"] * 9 + ["bus"] * 9


def pictures(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        PIL.Image.fromarray(pixels * (number != 5)).save(folder / name)
    return names


def builder(kind, folder, labels):
    rows = pd.DataFrame({"label": labels})
    if kind == "table":
        rows.assign(size=rows.index * 0.7 % 3).to_csv(folder / "rows.csv", index=False)
        return lambda **more: ldk.TabularDataModule(folder / "rows.csv", "label", **more)
    if kind == "text":
        return lambda **more: ldk.TextDataModule(rows.assign(text="a ride"), text="text", target="label", **more)
    if kind == "folders":
        pictures(folder, [f"{label}/{number}.png" for number, label in enumerate(labels)])
        return lambda **more: ldk.ImageClassificationDataModule(folder, image_size=32, **more)
    rows["filename"] = pictures(folder, [f"{number}.png" for number in rows.index])
    if kind == "boxes":
        rows = rows.assign(xmin=2, ymin=2, xmax=20, ymax=20)
    if kind in ("polygons", "runs", "planes"):
        rows = rows.assign(rle="40 9 72 9") if kind == "runs" else rows.assign(polygon="[2, 2, 20, 2, 20, 20]")
        task = "multilabel" if kind == "planes" else "multiclass"
        rows.to_csv(folder / "masks.csv", index=False)
        return lambda **more: ldk.SegmentationDataModule(images=folder, masks=folder / "masks.csv", task=task, **more)
    rows.to_csv(folder / "labels.csv", index=False)
    module = ldk.DetectionDataModule if kind == "boxes" else ldk.ImageClassificationDataModule
    return lambda **more: module(folder / "labels.csv", images=folder, image_size=32, **more)


def advised(message):
    return ast.literal_eval(re.search(r"label_map=(\{.*?\})", message)[1])


@pytest.mark.parametrize("kind", ["boxes", "polygons", "runs", "planes", "folders", "labels", "table", "text"])
def test_a_check_reads_on_past_two_spellings_that_stop_a_run(kind, tmp_path, found):
    build = builder(kind, tmp_path, LABELS)
    module = build(val=None, num_workers=0)
    with pytest.raises(ldk.DataError, match="both 'BUS' and 'bus'"):
        _ = module.classes
    findings = found(module)
    assert findings["refused"].severity == "error"
    assert ("blank_image" in findings) == (kind not in ("table", "text"))
    merged = advised(findings["refused"].advice)
    assert merged == advised(findings["similar_classes"].advice) == {"BUS": "bus", "Car": "car"}
    assert not ldk.CombinedDataModule({"only": module}).check().ok
    for unmerged in (module, build(val=None, num_workers=0)):  # so no check has kept or cached those classes
        with pytest.raises(ldk.DataError, match="both 'BUS' and 'bus', and 1 more"):
            _ = unmerged.classes
    assert build(label_map=merged).classes[-2:] == ["bus", "car"]
    first = ["background"] * (kind in ("polygons", "runs", "planes"))
    assert build(classes=first + sorted(set(LABELS))).classes[-4:] == ["BUS", "Car", "bus", "car"]


@pytest.mark.parametrize("module", [ldk.DatasetDataModule, ldk.StreamDataModule])
def test_two_spellings_in_samples_of_any_form(module, found):
    samples = [{"size": float(number), "label": label} for number, label in enumerate(LABELS)]
    data = samples if module is ldk.DatasetDataModule else lambda: iter(samples)
    assert advised(found(module(data, val=None, num_workers=0))["similar_classes"].advice)["Car"] == "car"


@pytest.mark.parametrize("kind", ["table", "text"])
def test_a_test_file_with_other_spellings_is_not_advised_to_drop_its_rows(kind, tmp_path):
    build = builder(kind, tmp_path, LABELS[2:])
    test = pd.DataFrame({"label": ["car.", "Bus"], "size": 1.5, "text": "a ride"})
    with pytest.raises(ldk.DataError, match="Correct their spelling") as caught:
        list(build(test=test, num_workers=0).test_dataloader())
    assert advised(str(caught.value)) == {"Bus": "bus", "car.": "car"}
    assert len(build(test=test, label_map=advised(str(caught.value))).indices("test")) == 2


def test_the_advice_on_a_marked_missing_label_is_whole(tmp_path):
    (tmp_path / "rows.csv").write_text("size,sex\n" + "1.5,male\n2.5,female\n" * 9 + "3.5,NA\n")
    with pytest.raises(ldk.DataError, match=r"missing_target='mask'\. That also needs missing=\['NA'\]"):
        ldk.TabularDataModule(tmp_path / "rows.csv", "sex").setup()
    masked = ldk.TabularDataModule(tmp_path / "rows.csv", "sex", missing_target="mask", missing=["NA"])
    assert masked.classes == ["female", "male"]


@pytest.mark.parametrize(("values", "places"), [("Male male female", ["'Male' and 'male'"]), ("g G t", None)])
def test_categories_that_are_spelled_in_several_ways(found, values, places):
    rows = pd.DataFrame({"sex": values.split() * 10, "sold": ["yes", "no"] * 15})
    finding = found(ldk.TabularDataModule(rows, "sold")).get("similar_categories")
    assert (finding and [place.text for place in finding.places]) == places


@pytest.mark.parametrize("kind", ["folders", "labels", "table", "text"])
def test_class_counts_are_in_the_order_of_the_classes(kind, tmp_path):
    module = builder(kind, tmp_path, ["b"] * 5 + ["a"] * 2 + ["c"] * 3)(val=None, classes=["c", "a", "b"])
    assert module.check().classes.counts["train"] == [3, 2, 5]
