"""No module imports itself by way of others, be it under TYPE_CHECKING or inside a function."""

import grimp
import pytest


def import_cycles(package):
    """Return the shortest cycle through each import that is part of one."""
    graph, cycles = grimp.build_graph(package, cache_dir=None), set()
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module):
            if chain := graph.find_shortest_chain(imported, module):
                first = chain.index(min(chain))
                cycles.add(" -> ".join([*chain[first:], *chain[: first + 1]]))
    return sorted(cycles)


def test_the_package_has_no_import_cycle():
    cycles = import_cycles("lightning_data_kit")
    assert not cycles, "\n".join(cycles)


@pytest.mark.parametrize(
    "closing",
    [
        "import looped.a",
        "from .. import a",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from looped.a import A",
        "def late():\n    from looped import a",
    ],
)
def test_a_cycle_is_found_however_it_is_closed(tmp_path, monkeypatch, closing):
    (tmp_path / "looped/inner").mkdir(parents=True)
    files = {"__init__": "", "inner/__init__": "", "a": "import looped.b", "b": "import looped.inner.c", "inner/c": ""}
    for name, code in files.items():
        (tmp_path / f"looped/{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert import_cycles("looped") == []
    (tmp_path / "looped/inner/c.py").write_text(closing)
    assert import_cycles("looped") == ["looped.a -> looped.b -> looped.inner.c -> looped.a"]
