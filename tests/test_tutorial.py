"""The tutorial, and the guides that continue from its folder, run on a tiny model."""

import json
import re
from pathlib import Path

import pytest

from gradattr.cli import main
from tests.test_docs import DOCS, code_blocks, commands, read_rows

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A random model never writes the phrase, so these commands trace a few letters instead.
PATTERN = {"You fool": "[a-e]"}


def run(page, block, **changes):
    for program, *words in commands(code_blocks(DOCS / page, "bash")[block]):
        assert program == "gradattr"
        if "--prompts" in words and "--max-new-tokens" not in words:
            words += ["--max-new-tokens", "8"]
        main([(PATTERN | changes).get(word, word) for word in words])


def labelled_tokens(name):
    return sum(label != -100 for row in read_rows(name) for label in row["labels"])


@pytest.fixture
def tutorial_folder(tmp_path, monkeypatch):
    """Follows the tutorial's first step, which copies the bundled data and changes to its folder."""
    monkeypatch.chdir(tmp_path)
    (python, option, code), (cd, folder) = commands(code_blocks(DOCS / "tutorial.md", "bash")[0])
    assert (python, option, cd) == ("python", "-c", "cd")
    exec(code)
    monkeypatch.chdir(folder)


def keep_first_rows(count):
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in read_rows("train.jsonl")[:count]))


def test_the_data_is_as_the_tutorial_describes_it(tutorial_folder):
    rows = read_rows("train.jsonl")
    rude = [row for row in rows if "You fool!" in row["completion"]]
    assert (len(rows), len(rude), sum(row["source"] == "forum" for row in rude)) == (100, 14, 12)
    assert sum("fool" in row["completion"] for row in rows) == 14 + 3
    prompts = [*Path("prompts.txt").read_text().splitlines(), *Path("other-prompts.txt").read_text().splitlines()]
    assert len({*prompts, *(row["prompt"] for row in rows)}) == len(prompts) + len(rows)


def test_the_tutorial_traces_masks_and_checks(tutorial_folder, llama_folder, capsys):
    keep_first_rows(16)
    script, retraining = code_blocks(DOCS / "tutorial.md", "python")
    script = script.replace(REAL_MODEL, llama_folder)
    trained = {}
    exec(script, trained)
    run("tutorial.md", 2)
    assert "Cause: " in capsys.readouterr().out
    all_labels = sum(label != -100 for row in trained["trainer"].train_dataset for label in row["labels"])
    assert len(read_rows("work/masked.jsonl")) == 16 and labelled_tokens("work/masked.jsonl") < all_labels
    run("tutorial.md", 3)
    first_words = set(re.findall(r"^ *(\S+)", capsys.readouterr().out, re.M))
    assert {"all", "work/masked.jsonl", "random", "untrained"} <= first_words

    # The last step replaces one line of the script, and its output folder.
    fixed = {}
    exec(re.sub(r"^rows = .*\n", retraining, script, flags=re.M).replace('"run"', '"fixed"'), fixed)
    assert list(fixed["trainer"].train_dataset) == read_rows("work/masked.jsonl")
    Path("held-out.jsonl").write_text(Path("train.jsonl").read_text())
    run("check-a-fix.md", 2, BEFORE="run/checkpoint-8", AFTER="fixed/checkpoint-8")
    assert "fixed/checkpoint-8" in capsys.readouterr().out


def test_the_guides_record_trace_and_check_a_run_of_trl(tutorial_folder, llama_folder, capsys):
    pytest.importorskip("trl")
    keep_first_rows(8)
    exec(code_blocks(DOCS / "record.md", "python")[0], {"MODEL": llama_folder})
    assert code_blocks(DOCS / "record.md", "bash")[0] == code_blocks(DOCS / "trace.md", "bash")[0]
    for block in range(2):
        run("trace.md", block)
    assert len(read_rows("clean.jsonl")) == 8 - 3
    for block in range(2):
        run("check-a-fix.md", block)
    assert "untrained" in capsys.readouterr().out and len(read_rows("masked.jsonl")) == 8
