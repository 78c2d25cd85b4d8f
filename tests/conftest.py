import gc
import logging
import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import torch
from hypothesis import settings

from tests import network_guard, tiers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_environment(tmp_path_factory):
    """Give the tests a cache folder of their own, and undo what Lightning writes to the environment."""
    before = dict(os.environ)
    os.environ["LDK_CACHE_DIR"] = str(tmp_path_factory.getbasetemp() / "cache")
    yield
    if multiprocessing.active_children():  # a loader that a traceback holds must not be counted by the next test
        gc.collect()
    os.environ.clear()
    os.environ.update(before)


def pytest_configure(config):
    folder = tempfile.mkdtemp()
    config.add_cleanup(lambda: shutil.rmtree(folder))
    network_guard.start(Path(folder, "reached"))


def pytest_itemcollected(item):
    if tiers.is_slow(item):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def only_loopback():
    """Fail a test that has reached beyond loopback, even if the guard's error was caught."""
    yield
    assert not network_guard.take_attempts()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real datasets that LDK_TEST_DATA names."""
    if not (folder := os.environ.get("LDK_TEST_DATA")):
        pytest.skip("LDK_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture
def summary(caplog):
    """Return a function that gives what has been printed at set-up so far."""
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    yield lambda: "\n".join(record.getMessage() for record in dict.fromkeys(caplog.records))
    logger.removeHandler(caplog.handler)
