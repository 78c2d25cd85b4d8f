"""Run a user's script as another system would."""

import os
import subprocess
import sys
from pathlib import Path

import lightning_data_kit

_GUARD = Path(__file__).with_name("startup") / "sitecustomize.py"
# One CPU gives one worker, which is enough, and each imports torch anew.
_SITE = """
import multiprocessing, os, runpy
runpy.run_path({guard!r})
multiprocessing.set_start_method({method!r})
os.sched_getaffinity = lambda pid: {{0}}
"""


def run_script(code, folder, start_method):
    """Run code, unchanged, as a file under a Python whose default start method is this one."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(_SITE.format(method=start_method, guard=str(_GUARD)))
    (folder / "script.py").write_text(code)
    paths = os.pathsep.join([str(folder / "site"), str(Path(lightning_data_kit.__file__).parents[1])])
    environment = {**os.environ, "PYTHONPATH": paths}
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
