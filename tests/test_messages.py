"""Summaries and progress: who shows them, where, and what quiets them."""

import io
import logging
import sys
import threading
import time

import pandas as pd
import pytest
from lightning_utilities.core.rank_zero import rank_zero_only

import lightning_data_kit as ldk
from lightning_data_kit.messages import inform, log, progress, tasks, working


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(tasks, "QUIET_SECONDS", 0)
    monkeypatch.setattr(tasks, "SECONDS_BETWEEN_FRAMES", 0.005)


@pytest.fixture
def set_level(caplog):
    def set_level(name, level):
        caplog.set_level(level, name)
        caplog.handler.setLevel(logging.NOTSET)

    return set_level


def wait_for(text, output):
    deadline = time.monotonic() + 20
    while text not in output():
        assert time.monotonic() < deadline, output()
        time.sleep(0.005)


def set_up_table():
    ldk.TabularDataModule(pd.DataFrame({"x": range(20), "y": ["a", "b"] * 10}), target="y").setup("fit")


def test_a_summary_shows_once_with_or_without_handlers(monkeypatch, capsys, caplog):
    inform("handled")
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        inform("100% unhandled")
    assert caplog.messages == ["handled"]
    assert capsys.readouterr().err == "100% unhandled\n"


@pytest.mark.parametrize(
    "name", ["lightning_data_kit", "lightning.pytorch", "lightning.pytorch.utilities.rank_zero", "pytorch_lightning"]
)
def test_a_level_quiets_the_summaries(set_level, caplog, name):
    set_up_table()
    assert caplog.messages
    caplog.clear()
    set_level(name, logging.WARNING)
    set_up_table()
    assert not caplog.messages


def test_our_level_goes_before_lightnings(set_level, caplog):
    set_level("lightning.pytorch", logging.ERROR)
    set_level(log.name, logging.INFO)
    inform("wanted")
    assert caplog.messages == ["wanted"]


def test_other_ranks_show_nothing(impatient, monkeypatch, caplog):
    monkeypatch.setattr(rank_zero_only, "rank", 1, raising=False)
    with working("Scanning"):
        inform("summary")
        time.sleep(0.1)
    assert not caplog.messages


def test_quick_work_shows_nothing(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "QUIET_SECONDS", 60)
    monkeypatch.setattr(tasks, "SECONDS_BETWEEN_FRAMES", 0.005)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert [time.sleep(0.02) or item for item in progress("abc", "Scanning")] == ["a", "b", "c"]
    assert not terminal.getvalue() and not caplog.messages


def test_a_terminal_shows_the_innermost_task_and_is_left_clean(impatient, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with working("Reading \x1b"):
        wait_for("Reading  [00:", terminal.getvalue)
        for item in progress(range(4), "Scanning", unit="file"):
            wait_for(f"{item}/4", terminal.getvalue)
    *_, last, rest = terminal.getvalue().split("\r")
    assert last.isspace() and not rest and not {"\n", "\x1b"} & set(terminal.getvalue())


def test_a_log_file_gets_few_plain_lines(impatient, caplog, capsys):
    with working("Scanning", 10):
        wait_for("Scanning", lambda: caplog.text)
        time.sleep(0.1)
    assert len(caplog.messages) == 1 and "0/10" in caplog.text and "\r" not in capsys.readouterr().err


def test_a_failure_ends_the_progress_that_its_traceback_holds(impatient):
    with pytest.raises(ZeroDivisionError), working("Reading"):
        items = progress(range(3), "Scanning")
        print(1 / next(items))
    wait_for("gone", lambda: "" if any(each.name == "progress" for each in threading.enumerate()) else "gone")


def test_a_slow_read_hook_and_a_slow_tokenizer_show(impatient, monkeypatch):
    class Slow(ldk.DataModule):
        def read(self, data):
            wait_for("Reading the train data", terminal.getvalue)
            return data

    def tokenize(text):
        wait_for("Tokenizing", terminal.getvalue)
        return text.split()

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    Slow(list(range(10))).setup("fit")
    texts = pd.DataFrame({"text": [f"word {number}" for number in range(10)], "label": [0, 1] * 5})
    assert ldk.TextDataModule(texts, text="text", target="label", tokenizer=tokenize).vocab_size
