"""Each field of each side file is damaged in turn. The command copes, or gives one message that names the file."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import gradattr
from gradattr import GradattrError
from tests.released import cases
from tests.released.test_released import FILES, move_run
from tests.store.making import collect

MISSING = object()
WRONG = [MISSING, None, "2", [], {}, -1, 2.5, True, 10**12]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files", symlinks=True))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def with_each_field_damaged(value, pick, depth):
    for key in value:
        wrong = pick.choice(WRONG)
        yield {k: v for k, v in value.items() if k != key} if wrong is MISSING else value | {key: wrong}
        if isinstance(value[key], dict) and depth > 1:
            yield from (value | {key: inner} for inner in with_each_field_damaged(value[key], pick, depth - 1))


def damaged(path, depth):
    """Contents for the file: cut short, no object, or with one field missing or of another type."""
    pick, whole = random.Random(path.name), path.read_bytes()
    yield from (b"", whole[: len(whole) // 2], b"[1]\n", b"[" * 100_000)
    start, stop = 0, len(whole)
    if path.suffix == ".record":
        start, stop = 8, 8 + int.from_bytes(whole[:8], "little")
    elif path.suffix == ".jsonl":
        stop = whole.index(b"\n")
    for value in with_each_field_damaged(json.loads(whole[start:stop]), pick, depth):
        text = json.dumps(value).encode()
        yield (len(text).to_bytes(8, "little") if start else b"") + text + whole[stop:]


def assert_copes_or_names(path, contents, command, check):
    path, refusals = Path(path), 0
    whole = path.read_bytes()
    for content in contents:
        path.write_bytes(content)
        try:
            result = command()
        except GradattrError as error:
            assert path.name in str(error), content[:2000]
            refusals += 1
        else:
            check(result)
    path.write_bytes(whole)
    assert refusals


@pytest.mark.parametrize(
    "name",
    [
        "stores/appended/header.json",
        "stores/appended/shards-1/append-8.json",
        "stores/plain.npy.record",
        "scores/cosine.npy.record",
    ],
)
def test_files_of_stores_and_scores(name):
    source = name.removesuffix(".record") if name.endswith(".record") else "stores/appended"
    commands = [
        partial(gradattr.info, source, verify=True),
        lambda: np.asarray(gradattr.score(source, source)).tolist(),
    ]
    if name.startswith("scores"):
        commands[1] = lambda: gradattr.select(source, "train.jsonl", count=2, quota=True).records
    for command in commands:

        def check(result, expected=command()):  # noqa: B008
            assert result == expected

        assert_copes_or_names(name, damaged(Path(name), 2), command, check)


@pytest.mark.parametrize("name", ["new/header.json", "new.npy.record"])
def test_collecting_again(name):
    out = name.removesuffix(".record").removesuffix("/header.json")
    expected = np.array(collect(out)[0])
    for content in list(damaged(Path(name), 2)):
        Path(name).write_bytes(content)
        try:
            assert np.array_equal(collect(out)[0], expected)
        except GradattrError as error:
            assert Path(name).name in str(error)


@pytest.mark.parametrize(
    ("name", "depth"),
    [
        ("run.json", 1),
        ("metrics.jsonl", 1),
        ("checkpoint-3/checkpoint.json", 2),
        ("checkpoint-3/optimizer/moments.json", 2),
    ],
)
def test_files_of_a_run(name, depth):
    out = Path("stopped-lora-run")
    move_run(out)
    start = shutil.copytree(out, "start", symlinks=True)

    def check(checkpoints):
        actual, expected = (adapter_weights(run) for run in (checkpoints[-1], Path("lora-run/checkpoint-6")))
        np.testing.assert_allclose(actual, expected, atol=2e-5)
        shutil.rmtree(out)
        shutil.copytree(start, out, symlinks=True)

    command = partial(gradattr.train, out=out, **cases.RUNS["lora-run"])
    assert_copes_or_names(out / name, damaged(out / name, depth), command, check)


def test_the_record_of_a_checkpoint_that_is_collected_from():
    move_run("lora-run")
    path = Path("lora-run/checkpoint-3/checkpoint.json")
    for content in ("", "[]", '{"settings": 1}', '{"settings": {"dtype": 2}}'):
        path.write_text(content)
        with pytest.raises(GradattrError, match="checkpoint.json"):
            gradattr.collect(adapter=path.parent, data="train.jsonl", dry_run=True)


def adapter_weights(checkpoint):
    tensors = load_file(checkpoint / "adapter_model.safetensors")
    return np.concatenate([tensors[key].ravel() for key in sorted(tensors)])


def test_files_of_an_evaluation():
    command = partial(gradattr.evaluate, "lds", out="lds")

    def check(result):
        assert result.estimates

    assert_copes_or_names("lds/evaluation.json", damaged(Path("lds/evaluation.json"), 2), command, check)
    for name in ("start", "baselines", "subset-1"):
        path = Path(f"lds/{name}.npz")
        with np.load(path) as file:
            arrays = dict(file)
        contents = [b"", path.read_bytes()[:-30], Path("scores/cosine.npy").read_bytes()]
        for key in arrays:
            for wrong in (np.array(["a"]), np.zeros((2, 2, 2)), np.array([10**6]), np.array(None)):
                np.savez("wrong.npz", **arrays | {key: wrong})
                contents.append(Path("wrong.npz").read_bytes())
        assert_copes_or_names(path, contents, command, check)


def test_an_evaluation_replaces_no_checkpoint_but_its_own():
    Path("lds/all.npz").unlink()
    Path("lds/checkpoint/notes.txt").write_text("mine")
    command = partial(gradattr.evaluate, "lds", out="lds", **cases.EVALUATIONS["lds"])
    with pytest.raises(GradattrError, match="notes.txt"):
        command()
    Path("lds/checkpoint/notes.txt").unlink()
    command()
    assert "files" in json.loads(Path("lds/checkpoint/checkpoint.json").read_text())
