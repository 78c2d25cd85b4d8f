"""Time a `Preprocessor` on one input at a time, beside what a service would otherwise call."""

import argparse
import functools
import importlib.util
import io
import json
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import PIL.Image
from torchvision import transforms

import lightning_data_kit as kit
from benchmarks.timing import race

Contenders = dict[str, Callable[[], Any]]


def table_of(width: int, count: int = 2000) -> pd.DataFrame:
    """Return columns of which 30% are categories and 5% dates, with a tenth of the cells missing."""
    rng, columns = np.random.default_rng(0), {}
    for number in range(width):
        if number % 20 == 0:
            moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**8, count), "s")
            columns[f"date{number}"] = moments.strftime("%Y-%m-%d %H:%M:%S")
        elif number % 10 >= 7:
            columns[f"category{number}"] = rng.choice([f"value {n}" for n in range(20)], count)
        else:
            columns[f"number{number}"] = rng.normal(size=count).round(4)
    return pd.DataFrame(columns).mask(rng.random((count, width)) < 0.1).assign(y=rng.integers(2, size=count))


def rows(width: int) -> Contenders:
    table = table_of(width)
    module = kit.TabularDataModule(table, "y")
    preprocessor = kit.Preprocessor.from_datamodule(module)
    (row,) = json.loads(table[:1].to_json(orient="records"))
    as_text = {name: str(value) for name, value in row.items() if value is not None}
    contenders: Contenders = {
        "kit, a dict": lambda: preprocessor([row]),
        "kit, a dict of strings": lambda: preprocessor([as_text]),
        "kit, a DataFrame": lambda: preprocessor(pd.DataFrame([row])),
    }
    if importlib.util.find_spec("sklearn"):
        fitted = column_transformer(table)
        contenders["scikit-learn, without the dates"] = lambda: fitted.transform(pd.DataFrame([row]))
    return contenders


def column_transformer(table: pd.DataFrame) -> Any:
    from sklearn import compose, impute, pipeline, preprocessing

    numbers = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    codes = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    steps = (numbers, list(table.filter(like="number"))), (codes, list(table.filter(like="category")))
    return compose.make_column_transformer(*steps).fit(table)


def images(folder: Path) -> Contenders:
    coarse = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    jpeg = cv2.imencode(".jpg", cv2.resize(coarse, (1920, 1440), interpolation=cv2.INTER_CUBIC))[1].tobytes()
    for number in range(10):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        (folder / f"{number % 2}/{number}.jpg").write_bytes(jpeg + bytes(number))
    module = kit.ImageClassificationDataModule(folder, crop_pct=0.875, normalize="imagenet")
    preprocessor = kit.Preprocessor.from_datamodule(module)
    normalize = transforms.Normalize(module.normalization.mean, module.normalization.std)
    usual = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize])
    return {
        "kit": lambda: preprocessor([jpeg]),
        "Pillow and torchvision": lambda: usual(PIL.Image.open(io.BytesIO(jpeg))),
    }


def texts() -> Contenders:
    text = " ".join(f"word{number}" for number in range(20))
    preprocessor = kit.Preprocessor.from_datamodule(kit.TextDataModule(pd.DataFrame({"text": [text] * 20})))
    return {"kit": lambda: preprocessor([text])}


def repeated(call: Callable[[], Any]) -> int:
    count, stop = 0, time.process_time() + 0.1
    while time.process_time() < stop:
        call()
        count += 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[20, 100, 300])
    widths = parser.parse_args().columns
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        cases = {f"A row of {width} columns": rows(width) for width in widths}
        cases |= {"A JPEG of 2.8 MP, to 224 px": images(Path(folder)), "A text of 20 words": texts()}
    for title, contenders in cases.items():
        runs = {name: functools.partial(repeated, call) for name, call in contenders.items()}
        print(f"\n{title}")
        for name, rate in race(runs, clock=time.process_time).items():
            print(f"  {name:<40}{1000 / rate:>8.2f} ms of CPU")


if __name__ == "__main__":
    main()
