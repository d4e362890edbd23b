"""The command line, its options, and the recipes."""

import inspect
import json
import re
import shlex
import subprocess
import sys
import typing

import numpy as np
import pytest

import gradattr
from gradattr.cli import COMMANDS, main
from gradattr.config.collect import CollectOptions
from gradattr.config.command import COMMAND_OPTIONS, accepts_options
from gradattr.config.declare import declared_options, flag, parse
from gradattr.config.recipes import with_recipe
from tests.launch import ROOT
from tests.tiny import token_rows


@pytest.fixture(autouse=True)
def in_folder_with_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in token_rows(3)))


def options_of(command):
    """Map each option to its flag, or to None if it exists only in Python."""
    options = declared_options(COMMAND_OPTIONS[command])
    return {option.key: None if option.python_only else flag(option.key) for option in options}


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    out, err = capsys.readouterr()
    assert stopped.value.code == 2 and not out and err.count("gradattr: error: ") == 1
    return err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("colect", "collect?"),
        ("collect --proj-dimm 8", "--proj-dim?"),
        ("collect --proj-dim", "--proj-dim"),
        ("collect --proj-dim 1e3", "'1e3'"),
        ("collect --proj-dim 0", "--proj-dim"),
        ("collect --proj-dim 99999999999", "16,777,216"),
        ("collect --proj-dim 8,8", "--proj-dim"),
        ("collect --seed 1 --seed 2", "--seed"),
        ("collect --projector fast", "sketch, rademacher, none"),
        ("collect rows.jsonl", "rows.jsonl"),
        ("collect --model m", "--data"),
        ("collect --data rows.jsonl", "--model"),
        ("collect --model m --data lost.jsonl", "lost.jsonl"),
        ("collect --model ./lost --data rows.jsonl", "./lost"),
        ("collect --model . --data rows.jsonl", "model"),
        ("collect --config lost.yaml", "lost.yaml"),
        ("collect --like lost.npy --data rows.jsonl", "lost.npy"),
        ("collect --part 0/4", "--part"),
        ("collect --loss-fn f", "--loss-fn"),
        ("score", "TRAIN"),
        ("score a.npy", "TARGET"),
        ("report a.npy", "TARGET"),
        ("info --verify lost", "lost"),
    ],
)
def test_a_mistake_ends_in_one_message(capsys, line, message):
    assert message in refusal(capsys, *line.split())


def test_values_that_look_like_python_stay_text(tmp_path, llama_folder, capsys):
    for name in ("007", "1e3", "None", "a,b"):
        main(["collect", "--model", llama_folder, "--data=rows.jsonl", "--out", name, "--proj_dim", "008"])
        assert gradattr.open_store(tmp_path / name).dims == (8,)
    assert not capsys.readouterr().out
    main(["score", "007", "1e3", "None", "--aggregate", "mean", "--weights", "-1,1", "--out", "scores.npy"])
    assert np.load("scores.npy") == pytest.approx(np.zeros(3), abs=1e-6) and "row 2" in capsys.readouterr().out


def test_help_and_early_refusals_do_not_import_torch():
    code = (
        "import sys; from gradattr.cli import COMMANDS, main\n"
        "for words in [[], ['--version'], "
        "*([c, h] for c in COMMANDS for h in ('--help', '--help-all'))]: main(words)\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)\n"
        "try: main(['collect', '--model', 'm', '--data', 'lost.jsonl'])\n"
        "except SystemExit: assert 'torch' not in sys.modules\n"
    )
    assert (
        "--proj-dim" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_each_option_is_a_flag_and_a_keyword(capsys, command):
    main([command, "--help-all"])
    shown, keywords = capsys.readouterr().out, inspect.signature(getattr(gradattr, command)).parameters
    for key, name in options_of(command).items():
        assert key in keywords and (name is None or name in shown)


@pytest.mark.parametrize("name", [*COMMANDS, "session"])
def test_type_checkers_see_the_keywords_that_a_function_takes(name):
    function = getattr(gradattr, name)
    written = inspect.signature(inspect.unwrap(function)).parameters
    (typed_dict,) = typing.get_args(written["options"].annotation)
    assert sorted([*written.keys() - {"options"}, *typed_dict.__optional_keys__]) == sorted(
        inspect.signature(function).parameters
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_short_help_shows_few_flags_and_examples_that_parse(capsys, monkeypatch, command):
    main([command, "--help"])
    lines = capsys.readouterr().out.splitlines()
    shown = [line.split()[0] for line in lines if line.startswith("  --")]
    offered = [name for name in options_of(command).values() if name]
    assert min(10, len(offered)) <= len(shown) <= 20 and set(shown) <= set(offered)
    assert ("--help-all" in lines[-1]) == (len(shown) < len(offered))

    examples, calls = [line for line in lines if line.startswith("  gradattr ")], []

    @accepts_options(COMMAND_OPTIONS[command])
    def record(measure=None, *arguments, **options):
        calls.append(parse(COMMAND_OPTIONS[command], options))

    monkeypatch.setattr(gradattr, command, record)
    for example in examples:
        main(shlex.split(example)[1:])
    assert len(calls) == len(examples) > 0


@pytest.mark.parametrize(
    ("options", "as_flag", "as_keyword"),
    [
        ({"proj_dim": "0"}, r"--proj-dim .*\b1\b", r"proj_dim= .*\b1\b"),
        ({"ekfac_rows": "4"}, "--ekfac-rows .*--transform ekfac", 'ekfac_rows= .*transform="ekfac"'),
        ({"out": "rows.jsonl.npy"}, "--overwrite", "overwrite=True"),
        ({"seed": "one --limit"}, "--seed .*'one --limit'", "seed= .*'one --limit'"),
    ],
    ids=["a value", "a choice", "a switch", "quoted text"],
)
def test_one_fault_names_a_flag_on_the_command_line_and_a_keyword_in_python(
    llama_folder, capsys, options, as_flag, as_keyword
):
    options = {"model": llama_folder, "data": "rows.jsonl"} | options
    if "out" in options:
        gradattr.collect(**options, seed=1)
    assert re.search(as_flag, refusal(capsys, "collect", *(f"--{key}={value}" for key, value in options.items())))
    with pytest.raises(gradattr.GradattrError, match=as_keyword):
        gradattr.collect(**options)


def test_a_whole_command_in_an_error_keeps_its_flags(llama_folder):
    store = gradattr.collect(llama_folder, "rows.jsonl", proj_dim=8)
    with pytest.raises(gradattr.GradattrError) as refused:
        gradattr.score(store, "rows.jsonl", exact=True)
    assert "exact=True" in str(refused.value)
    assert "gradattr collect --like" in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_is_read_as_flags_are_and_flags_override_it(tmp_path, encoding):
    text = "proj-dim: [010, 32]\r\nlora_alpha: 1e1\r\nout: 007\r\nseed: 5\r\nparams:\r\noverwrite: yes\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    values = with_recipe(CollectOptions, {"config": "r.yaml", "seed": "6"})
    assert values == {
        "proj_dim": (10, 32),
        "lora_alpha": 10,
        "out": "007",
        "seed": 6,
        "overwrite": True,
        "config": "r.yaml",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sed: 1", "--seed"),
        ("seed: 1\nseed: 2", "line 2"),
        ("seed: {a: 1}", "line 1"),
        ("- seed", "option: value"),
        ("seed: [", "YAML"),
        ("seed: " + "[" * 5000, "YAML"),
        ("#" * 1_000_001, "1,000,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_recipe_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "r.yaml").write_text(text)
    assert message in refusal(capsys, "collect", "--config", "r.yaml")


@pytest.mark.parametrize("path", sorted((ROOT / "configs/collect").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_collect_recipes_run(tmp_path, llama_folder, path):
    options = {"model": llama_folder, "data": "rows.jsonl", "dtype": "float32"}
    if "transform" in with_recipe(CollectOptions, {"config": path}):
        options["adapter"] = gradattr.train(out="warmup", params="lora", **options)[-1]
    assert np.asarray(gradattr.collect(config=f"collect/{path.stem}", **options)).any(1).all()
