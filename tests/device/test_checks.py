"""Every kind and target, on the simulated GPU. ``make gpu`` runs the same checks on CUDA."""

import pytest

from tests.device.checks import CHECKS


@pytest.mark.parametrize("name", CHECKS)
def test_check(name, gpu, folder):
    CHECKS[name](gpu, folder)
