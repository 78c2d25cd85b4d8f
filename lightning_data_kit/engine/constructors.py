"""What the constructors of all DataModules do alike: take any containers, explain unknown names, and show their own."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from types import FrameType
from typing import Any

from lightning_data_kit.engine.containers import DATA_ARGUMENTS, is_config, plain_argument
from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.other_names import advice
from lightning_data_kit.engine.selection.groups import as_groups

_VARIABLE = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def is_ours(cls: type) -> bool:
    """Tell a class of the library from a user's."""
    return cls.__module__.startswith("lightning_data_kit.")


def own_parameters(cls: Any) -> dict[str, Parameter]:
    """Return the parameters of a class's constructor as it is written, without ``self``."""
    return dict(list(inspect.signature(cls.__init__).parameters.items())[1:])


def accepted(module: Any, name: str, value: Any) -> Any:
    """Return an argument of the library's in plain containers. A subclass's ``read`` gets arrays and configs whole."""
    if name == "group_by":
        return as_groups(plain_argument(name, value))
    is_data = name in DATA_ARGUMENTS and not name.endswith("_sets")
    is_more_than_items = hasattr(value, "ndim") or is_config(value, "DictConfig")
    return value if is_data and is_more_than_items and overrides(module, "read") else plain_argument(name, value)


def accepting(init: Callable[..., None]) -> Any:
    """Wrap a constructor of the library's, so that it gets `accepted` values and refuses unknown names with advice."""
    signature = inspect.signature(init)
    names = list(signature.parameters)[1:]

    @functools.wraps(init)
    def accept(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError:  # an unknown name is the likely cause of a missing argument too
            known = [*inspect.signature(type(self)).parameters]
            if unknown := [name for name in kwargs if name not in (*known, *names)]:
                message = f"{type(self).__name__} has no argument {unknown[0]!r}. {advice(unknown[0], known)}"
                raise TypeError(message.strip()) from None
        positional = [accepted(self, name, value) for name, value in zip(names, args, strict=False)]
        keywords = {name: accepted(self, name, value) for name, value in kwargs.items()}
        init(self, *positional, *args[len(names) :], **keywords)
        vars(self)["_run"].chosen = frozenset([*names[: len(args)], *kwargs])  # the outermost constructor ends last

    return accept


def outermost_constructor(module: Any, frames: Iterable[FrameType]) -> FrameType | None:
    """Return the frame of the constructor that the user called, given the frames of a call from one of them."""
    found = None
    for frame in itertools.dropwhile(lambda frame: frame.f_code.co_name != "__init__", frames):
        if frame.f_locals.get("self") is not module or frame.f_code.co_name not in ("__init__", "accept"):
            break
        found = frame if frame.f_code.co_name == "__init__" else found
    return found


class FullSignature:
    """A class's ``__signature__``, with the arguments that its constructor hands on in ``**kwargs``.

    That of ``__init__`` stays as it is written, since ``save_hyperparameters`` and LightningCLI go by it.
    """

    def __get__(self, instance: Any, cls: Any) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")
        own = own_parameters(cls)
        rest = [it for it in own.values() if it.kind is Parameter.VAR_KEYWORD]
        found = {name: it for name, it in own.items() if it not in rest}
        for parameter in _handed_on(cls) if rest else ():
            found.setdefault(parameter.name, parameter.replace(kind=Parameter.KEYWORD_ONLY))
        is_complete = is_ours(next(_with_constructors(cls)))
        return inspect.Signature([*found.values(), *([] if is_complete else rest)])


def _with_constructors(cls: type) -> Iterator[type]:
    return (base for base in cls.__mro__ if "__init__" in vars(base))


def _handed_on(cls: type) -> Iterator[Parameter]:
    """Yield the optional parameters of a class's bases. The first one is the data, which a subclass gives itself."""
    for base in list(_with_constructors(cls))[1:]:
        parameters = list(own_parameters(base).values())
        for parameter in parameters[is_ours(base) :]:
            if parameter.kind not in _VARIABLE and parameter.default is not Parameter.empty:
                yield parameter
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
            return
