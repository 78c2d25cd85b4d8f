"""Python imports this as it starts, which puts the programs that tests start behind the network guard too."""

import importlib.util
from pathlib import Path

spec = importlib.util.spec_from_file_location("network_guard", Path(__file__).parents[1] / "network_guard.py")
spec.loader.exec_module(guard := importlib.util.module_from_spec(spec))
guard.install()
