import numpy as np
import pytest


@pytest.fixture
def reviews():
    """Return a function that makes a table of texts whose class can be told from their words."""

    def make(count=60, longest=12, seed=0):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(count) % 2
        filler = [[f"w{word}" for word in rng.integers(40, size=rng.integers(longest))] for _ in labels]
        texts = [" ".join([["awful", "great"][label], *words]) for label, words in zip(labels, filler, strict=True)]
        return {"text": texts, "other": texts[::-1], "label": [["neg", "pos"][label] for label in labels]}

    return make


@pytest.fixture
def counting(tmp_path):
    """Return a function that writes the numbers from 0 as a text, and gives its path."""

    def write(count, per_line=10, name="numbers.txt"):
        lines = (" ".join(map(str, range(start, min(start + per_line, count)))) for start in range(0, count, per_line))
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write
