"""The package as a stranger meets it: importing it, its public names, and the manual's snippets."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_data_kit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

IMPORT = """
import logging, multiprocessing, os, random, sys, warnings
import cv2, lightning.pytorch, numpy, pandas, torch

def settings():
    return (
        dict(os.environ), torch.get_num_threads(), cv2.getNumThreads(), torch.get_default_dtype(), numpy.geterr(),
        multiprocessing.get_start_method(allow_none=True), torch.multiprocessing.get_sharing_strategy(),
        random.getstate(), torch.get_rng_state().tolist(), logging.root.level, list(logging.root.handlers),
    )

before, contacts = settings(), []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and contacts.append(event))
import lightning_data_kit
assert settings() == before
assert not contacts
assert not {"albumentations", "webdataset", "s3fs", "tokenizers", "sklearn"} & sys.modules.keys()
"""


def test_importing_contacts_nobody_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", IMPORT], check=True, timeout=200)


@pytest.mark.parametrize("name", lightning_data_kit.__all__)
def test_every_public_name_has_a_docstring(name):
    value = getattr(lightning_data_kit, name)
    assert value.__doc__
    own = vars(value).items() if inspect.isclass(value) else ()
    assert [key for key, member in own if key[0] != "_" and callable(member) and not inspect.getdoc(member)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
