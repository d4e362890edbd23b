"""Files of one pool that each have their own column options."""

import json
from pathlib import Path

import pytest

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.data.support import examples_of, jsonl, written
from tests.tiny import save_tiny

CLEAN = [{"prompt": "Why?", "completion": "So."}, {"text": "A page."}, {"text": "One.\nTwo."}, {"text": "Last."}]
POOL = "qa.csv,web,notes[1].txt,rest.jsonl"
FILE_OPTIONS = {
    "qa.csv": {"prompt_column": "Q", "response_column": "A"},
    "web/*.jsonl": {"text_column": "Q"},
    "notes[1].txt": {"text_rows": "paragraph"},
}
TYPED = '{qa.csv: {prompt-column: Q, response_column: A}, web: {text_column: Q}, "*.txt": {text_rows: paragraph}}'


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "qa.csv", "Survey, 2024\nQ;A\nWhy?;So.\n")
    written(tmp_path / "web/a.jsonl", jsonl([{"Q": "A page.", "A": "unused"}]))
    written(tmp_path / "notes[1].txt", "One.\nTwo.\n")
    written(tmp_path / "rest.jsonl", jsonl(CLEAN[3:]))


def hashes(source, **options):
    with examples_of(source, **options) as examples:
        return examples.hashes.tolist()


def test_each_file_is_read_by_its_own_options(tmp_path):
    by_path = {tmp_path / name: options for name, options in FILE_OPTIONS.items() if "*" not in name} | {
        "a.jsonl": {"text_column": "Q"}
    }
    for options in (FILE_OPTIONS, TYPED, by_path):
        assert hashes(POOL, file_options=options) == hashes(CLEAN)


def test_they_replace_the_pools_column_options():
    options = {"qa.csv": FILE_OPTIONS["qa.csv"], "rest.jsonl": {}}
    assert hashes("qa.csv,web,rest.jsonl", text_column="Q", file_options=options) == hashes(CLEAN[:2] + CLEAN[3:])


def test_an_option_that_they_replace_for_every_file_is_refused():
    with pytest.raises(GradattrError, match="--span-column"):
        hashes("qa.csv", span_column="A", file_options={"qa.csv": FILE_OPTIONS["qa.csv"]})


def test_templates_in_a_recipe(tmp_path, capsys):
    recipe = "file_options:\n  qa.csv:\n    prompt_template: 'Say {Q}'\n    response_template: '{A}!'\n"
    options = {"config": written(tmp_path / "a.yaml", recipe), "dry_run": True, "chat_format": "raw"}
    gradattr.collect(save_tiny(tmp_path / "model"), "qa.csv,rest.jsonl", **options)
    assert "Say Why?⟦So.!" in capsys.readouterr().out


def test_a_row_that_moves_to_a_file_with_other_options_is_another_row(tmp_path):
    rows, model = [{"Q": "a", "A": "b"}, {"Q": "c", "A": "d"}], save_tiny(tmp_path / "model")
    options = {"a.jsonl": {"text_column": "Q"}, "b.jsonl": {"text_column": "A"}}

    def collect(first):
        files = written(tmp_path / "a.jsonl", jsonl(rows[:first])), written(tmp_path / "b.jsonl", jsonl(rows[first:]))
        gradattr.collect(model, files, file_options=options, proj_dim=64, out="pool")

    collect(1)
    with pytest.raises(GradattrError, match="row 1"):
        collect(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (None, "qa.csv, line .*--target-file-options"),
        (FILE_OPTIONS | {"rets.jsonl": {}}, "--target-file-options.*'rets.jsonl'.*rest.jsonl"),
        (FILE_OPTIONS | {"*.csv": {}}, "qa.csv.*\\*.csv"),
        ({"qa.csv": {"promt_column": "Q"}}, "'qa.csv'.*prompt_column"),
        ({"qa.csv": {"limit": 1}}, "limit"),
        ({"qa.csv": {"text_rows": "page"}}, "paragraph"),
        ({"qa.csv": {"text_column": "Q", "prompt_column": "Q"}}, "text-column.*prompt-column"),
        ({"prompt_column": "Q"}, "prompt_column"),
        ("{qa.csv: {}, qa.csv: {}}", "qa.csv"),
        ("{*.csv: {}}", "quotes"),
        (["qa.csv"], "prompt_column"),
    ],
    ids=lambda value: "",
)
def test_mistakes_are_named(options, message):
    with pytest.raises(GradattrError, match=message):
        examples_of(POOL, file_options=options, prefix="target_")


def test_a_store_reads_its_files_again_in_the_same_way(tmp_path):
    save_tiny(tmp_path / "model")
    main(["collect", "--model", "model", "--data", POOL, "--file-options", TYPED, "--proj-dim", "64", "--out", "pool"])
    options = {"proj_dim": 64, "out": "pool"}
    store = gradattr.collect("model", POOL, file_options=FILE_OPTIONS, **options)
    assert [source.get("options") for source in store.header.data["sources"]] == [*FILE_OPTIONS.values(), None]
    with pytest.raises(GradattrError):
        gradattr.collect("model", POOL, file_options=FILE_OPTIONS | {"web/*.jsonl": {"text_column": "A"}}, **options)

    gradattr.collect(like="pool", data="rest.jsonl", out="target")
    moved = [Path(name).rename(f"moved{Path(name).suffix}") for name in ("qa.csv", "web/a.jsonl", "notes[1].txt")]
    data = [*moved, "rest.jsonl"]
    assert gradattr.score("pool", "target", exact=True, data=data).top()[0].row == 3
    gradattr.score("pool", "target", out="scores.npy")
    gradattr.select("scores.npy", data, count=4, out="selected.jsonl")
    rows = {row["gradattr_row"]: row for row in map(json.loads, Path("selected.jsonl").read_text().splitlines())}
    assert (rows[0]["A"], rows[2]["text"]) == ("So.", "One.\nTwo.")
    gradattr.report("pool", "target", data=data, out="report.html")
    assert "A page." in Path("report.html").read_text()
