"""Progress is one bar in a terminal or notebook and plain lines in a log file, and other libraries stay quiet."""

import io
import logging
import sys

import pytest
from tqdm.auto import tqdm

from gradattr.utils import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookCell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def show_progress_at_once(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.delenv("TRANSFORMERS_VERBOSITY", raising=False)
    monkeypatch.setattr(console, "SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LOG_LINES", 0)


def output_of_nested_loops(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    with console.quiet_libraries():
        for _ in console.progress("Outer", range(2)):
            assert list(console.progress("Inner", "ab")) == ["a", "b"]
            assert list(tqdm("ab", desc="Library", disable=False)) == ["a", "b"]
            tqdm(total=5, desc="Download", unit="B", disable=False).close()
    return stream.getvalue()


@pytest.mark.parametrize("stream", [Terminal, NotebookCell])
def test_only_the_outer_task_and_downloads_get_a_bar(monkeypatch, stream):
    output = output_of_nested_loops(monkeypatch, stream())
    assert "\rOuter" in output
    assert "Download" in output
    assert "Inner" not in output
    assert "Library" not in output


def test_a_log_file_gets_plain_lines(monkeypatch):
    output = output_of_nested_loops(monkeypatch, io.StringIO())
    assert "\r" not in output
    assert [line.split(":")[0] for line in output.splitlines()] == ["Outer", "Outer"]


@pytest.mark.parametrize("variable", ["TQDM_DISABLE", "RANK"])
def test_progress_can_be_switched_off(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert "Outer" not in output_of_nested_loops(monkeypatch, Terminal())


def test_libraries_are_restored_after_an_error(capsys):
    logger = logging.getLogger("transformers.modeling_utils")
    logging.getLogger("transformers").setLevel(logging.WARNING)
    with pytest.raises(KeyError), console.quiet_libraries(), console.quiet_libraries():
        assert not logger.isEnabledFor(logging.WARNING)
        raise KeyError
    assert logger.isEnabledFor(logging.WARNING)
    list(tqdm("ab", desc="Library", disable=False))
    assert "Library" in capsys.readouterr().err
