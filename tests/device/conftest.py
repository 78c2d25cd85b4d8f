import pytest

from tests.device.data import write_data
from tests.device.gpus import gpu_named


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("device"))


@pytest.fixture
def gpu():
    with gpu_named("simulated") as found:
        yield found
