"""Public names that are imported on first use, so that serving a model loads neither Lightning nor other kinds."""

import dis
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from lightning_data_kit.messages.logs import keeping_loggers


def lazy_names(package: str, family: str | None = None) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return ``__getattr__`` and ``__dir__`` for a package that imports its names under ``TYPE_CHECKING``.

    Args:
        package: Its ``__name__``.
        family: The names that end in this are imported together.
    """
    module = sys.modules[package]
    homes = _imports_of(module)

    def find(name: str) -> Any:
        if homes.get(name, package) != package:
            relatives = [each for each in homes if family and name.endswith(family) and each.endswith(family)]
            with keeping_loggers():
                for each in relatives or [name]:
                    setattr(module, each, getattr(importlib.import_module(homes[each]), each))
        elif name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        else:
            raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=module)
        return vars(module)[name]

    return find, lambda: sorted({*vars(module), *module.__all__})


def _imports_of(module: Any) -> dict[str, str]:
    """Return the module that each name is imported from. This reads the code, since a frozen program has no source."""
    homes, home = {}, ""
    for instruction in dis.get_instructions(module.__loader__.get_code(module.__name__)):
        if instruction.opname == "IMPORT_NAME":
            home = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            homes[instruction.argval] = home
    return homes
