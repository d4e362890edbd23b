"""The commands in the reference pages run, and do what the pages say."""

import json
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr.cli import main
from tests.test_docs import DOCS, ROWS, code_blocks, commands


@pytest.fixture
def run_example(tmp_path, monkeypatch, llama_folder):
    monkeypatch.chdir(tmp_path)
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[:4]))

    def run(page, block=0):
        for _, *words in commands(code_blocks(DOCS / page, "bash")[block]):
            main([{"MODEL": llama_folder, "ADAPTER": "run/last"}.get(word, word) for word in words])

    return run


def test_the_dry_run_marks_the_reply_and_writes_nothing(run_example, capsys):
    run_example("data.md")
    assert f"⟦{ROWS[0]['completion']}" in capsys.readouterr().out.replace("⟦ ", "⟦")
    assert [path.name for path in Path().iterdir()] == ["train.jsonl"]


def test_an_exported_store_has_the_vectors_of_its_folder(run_example):
    run_example("formats.md")
    np.testing.assert_array_equal(np.load("train.npy"), np.asarray(gradattr.open_store("train")))


def test_an_adapter_decides_which_gradients_are_collected(run_example):
    run_example("models.md", 1)
    assert gradattr.open_store("train.npy").header.transform == "adam"
    run_example("models.md", 0)
    for store, has_adapter in (("whole.npy", False), ("adapter.npy", True)):
        assert {"lora_" in name for name, _ in gradattr.open_store(store).header.parameters} == {has_adapter}
