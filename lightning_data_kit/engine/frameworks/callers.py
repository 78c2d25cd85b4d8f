"""Finds the call of Accelerate or Fabric that a loader was handed to."""

from typing import Any

from lightning_data_kit.engine.progress.internals import call_stack


def arguments_of(method: str) -> dict[str, Any]:
    """Return the variables of the running method with this qualified name, or none if it is not running."""
    return next((frame.f_locals for frame in call_stack() if frame.f_code.co_qualname == method), {})
