"""Write the pinned values anew, from the library as it is: ``python -m tests.golden``.

Do that only for a new case, or for a change of orders or draws that the changelog announces. A saved state stands for
users' checkpoints, so one that exists is never written over: a new format gets files of its own.
"""

import json
import os
import tempfile
from pathlib import Path

from tests.golden.cases import CASES, KINDS, case, write_data
from tests.golden.observing import HERE, interrupted, observed, observed_at_scale


def write(path, values):
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


with tempfile.TemporaryDirectory() as temporary:
    os.environ["LDK_CACHE_DIR"] = str(Path(temporary, "cache"))
    folder = write_data(Path(temporary))
    for name in CASES:
        with case(name, folder) as make:
            write(HERE / "expected" / f"{name}.json", observed(make))
            if name in KINDS:
                saved = interrupted(make)
                if not (path := HERE / "states" / f"{name}.v{saved['state']['version']}.json").exists():
                    write(path, {**saved, "state": repr(saved["state"])})  # JSON has no tuples
    with case("subclass", folder) as make:
        write(HERE / "expected" / "at_scale.json", observed_at_scale(make))
