import functools

from lightning_data_kit.testing import check_datamodule
from tests.helpers import Numbers


def test_the_base_keeps_the_contract():
    check_datamodule(functools.partial(Numbers, 43, val=0.17, test=0.15, predict=7))
