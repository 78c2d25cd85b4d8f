import shutil

import pytest

from lightning_data_kit import toy


@pytest.fixture(scope="session")
def clean_shapes(tmp_path_factory):
    return toy.shapes(tmp_path_factory.mktemp("shapes"), 150, 64).parent


@pytest.fixture
def shapes(clean_shapes, tmp_path):
    """A copy of the toy data, to plant faults in."""
    return shutil.copytree(clean_shapes, tmp_path / "shapes")


@pytest.fixture
def found():
    """Return a function that gives a check's findings by kind."""
    return lambda module: {finding.kind: finding for finding in module.check().findings}
