"""Train every DataModule of an installed copy of the package. The Makefile runs this outside the checkout."""

import os
import sys
from pathlib import Path

from tests.kinds import KINDS, fitted, make, planned, write_data

CHECKOUT = Path(__file__).resolve().parents[1] / "lightning_data_kit"

if __name__ == "__main__":
    os.environ["LDK_CACHE_DIR"] = str(Path("cache").resolve())
    folder = write_data(Path("data"))
    for kind in KINDS:
        seen = fitted(make(kind, folder))
        assert seen and seen == planned(make(kind, folder, num_workers=0)), kind

    import lightning_data_kit.cli
    import lightning_data_kit.testing

    files = [Path(module.__file__) for name, module in sys.modules.items() if name.startswith("lightning_data_kit")]
    assert [file for file in files if file.is_relative_to(CHECKOUT)] == []
    assert Path(lightning_data_kit.__file__).with_name("py.typed").exists()
    print(f"Trained {', '.join(KINDS)} from {Path(lightning_data_kit.__file__).parent}")
