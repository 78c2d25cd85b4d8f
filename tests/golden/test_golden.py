"""Splits, orders, draws and saved states stay as they were. ``python -m tests.golden`` writes the pinned values."""

import ast
import json

import pytest

from tests.golden.cases import CASES, KINDS, case, write_data
from tests.golden.observing import HERE, differences, ids_of, interrupted, observed, observed_at_scale

STATES = sorted(path.stem for path in (HERE / "states").glob("*.json"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("golden"))


def pinned(kind, name):
    return json.loads((HERE / kind / f"{name}.json").read_text())


def stored(name):
    saved = pinned("states", name)
    return {**saved, "state": ast.literal_eval(saved["state"])}


@pytest.mark.parametrize("name", CASES)
def test_splits_orders_and_batches(folder, name):
    with case(name, folder) as make:
        assert not list(differences(observed(make), pinned("expected", name)))


def test_the_split_and_order_of_a_hundred_million_samples(folder):
    with case("subclass", folder) as make:
        assert observed_at_scale(make) == pinned("expected", "at_scale")


@pytest.mark.parametrize("name", KINDS)
def test_the_state_that_is_saved(folder, name):
    with case(name, folder) as make:
        saved = interrupted(make)
    assert not list(differences(saved, stored(f"{name}.v{saved['state']['version']}")))


@pytest.mark.parametrize("name", STATES)
def test_a_stored_state_resumes(folder, name):
    saved = stored(name)
    with case(name.partition(".")[0], folder) as make:
        module = make(seed=None)
        module.load_state_dict(saved["state"])
        loader = module.loader("train")
        assert ids_of(loader) == saved["rest of the epoch"] != []
        assert ids_of(loader) == saved["next epoch"]


@pytest.mark.parametrize("name", ["detection", "segmentation_shards", "keypoints"])
def test_the_tolerance_notices_another_draw_for_each_image(folder, name):
    with case(name, folder) as make:
        first, second = (observed(lambda seed=seed: make(seed=seed, shuffle=False)) for seed in (1, 2))
    found = [result["batch 0 of train, epoch 0"]["images"][1:] for result in (first, second)]
    for start in range(0, len(found[0]), 4):
        assert list(differences(found[0][start : start + 4], found[1][start : start + 4]))
