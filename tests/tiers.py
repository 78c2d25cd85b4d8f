"""Tell the slow tests, which ``make test-quick`` leaves out, by what their code names.

A test is slow if it starts ranks, servers or programs, or reads real data: itself, or through its fixtures, its
parameters or the helpers under tests/ that those name. Mark any other test of over a second with ``pytest.mark.slow``.
"""

import functools
import inspect
from pathlib import Path

SLOW_NAMES = frozenset(
    {"run_ranks", "check_datamodule", "ddp_spawn", "subprocess", "http_server", "s3_server", "ftp_server", "real_data"}
)

_TESTS = str(Path(__file__).parent)


def is_slow(item):
    fixtures = [definition.func for chain in item._fixtureinfo.name2fixturedefs.values() for definition in chain]
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    functions = filter(inspect.isfunction, [item.function, *fixtures, *parameters])
    if item.path.name.endswith("examples.py") or item.name.startswith("test_bench"):  # these train and time
        return True
    return any(SLOW_NAMES.intersection(names) for names in [item.fixturenames, *map(_names_reached, functions)])


@functools.cache
def _names_reached(function):
    names, seen, waiting = set(), set(), [function]
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function.hypothesis.inner_test if hasattr(function, "hypothesis") else function)
        if function not in seen and function.__code__.co_filename.startswith(_TESTS):
            seen.add(function)
            names.update(own := _names_in(function.__code__))
            waiting += filter(inspect.isfunction, map(function.__globals__.get, own))
    return names


def _names_in(code):
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    return {*code.co_names, *strings}.union(*map(_names_in, filter(inspect.iscode, code.co_consts)))
