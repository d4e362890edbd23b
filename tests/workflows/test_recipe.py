"""`gradattr run`."""

import json

import numpy as np
import pyarrow.parquet
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from gradattr.config.pipeline import read_steps
from tests.attribution.exact.reference import write_rows
from tests.collection.processes import COMMAND_LINE, Job, free_port, torchrun
from tests.collector_internals import interrupt_once
from tests.launch import ROOT
from tests.tiny import token_rows

RECIPE = """
max_length: 20
train: {params: lora, fraction: 0.5, epochs: 2, batch_size: 4, lr: 1e-2, schedule: linear}
collect: {transform: adam, proj_dim: 256, store_dtype: float32}
score: {aggregate: mean}
select: {count: 3}
"""
ROWS = token_rows(12)


@pytest.fixture
def given(tmp_path, llama_folder):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    data, target = write_rows(tmp_path / "pool.jsonl", ROWS), write_rows(tmp_path / "task.jsonl", token_rows(2, seed=1))
    return {"model": llama_folder, "data": data, "target": target, "out": tmp_path / "work"}


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory, llama_folder):
    """The stores that RECIPE stands for."""
    out, shared = tmp_path_factory.mktemp("by-hand"), {"data": ROWS, "max_length": 20}
    training = {"params": "lora", "fraction": 0.5, "epochs": 2, "batch_size": 4, "lr": 1e-2, "schedule": "linear"}
    gradattr.train(model=llama_folder, out=out / "run", **shared, **training)
    options = {"checkpoints": out / "run", "transform": "adam", "proj_dim": 256, "store_dtype": "float32"}
    return gradattr.collect(target=token_rows(2, seed=1), out=out / "a", target_out=out / "b", **shared, **options)


def flags(given):
    return [f"--{key}={value}" for key, value in given.items()]


def picked(folder):
    return [json.loads(line)["gradattr_row"] for line in (folder / "selected.jsonl").read_text().splitlines()]


def test_it_equals_its_steps_resumes_and_serves_other_targets(tmp_path, given, by_hand, monkeypatch, capsys):
    recipe = tmp_path / "recipe.yaml"
    batches = interrupt_once(monkeypatch, after=2)  # at the second checkpoint
    with pytest.raises(KeyboardInterrupt):
        gradattr.run(recipe, **given)
    main(["run", str(recipe), *flags(given)])
    expected, results = np.asarray(gradattr.score(*by_hand, aggregate="mean")), given["out"] / "for-task"
    assert np.load(results / "scores.npy") == pytest.approx(expected, abs=1e-5)
    assert picked(results) == np.argsort(-expected)[:3].tolist()
    assert "Selected 3 of 12 rows" in capsys.readouterr().out
    assert sum(map(len, batches)) == 2 * (12 + 2)

    batches.clear()
    assert gradattr.run(recipe, **given).rows.tolist() == picked(results) and not batches
    other = gradattr.run(recipe, **given | {"target": ROWS[5:6]})
    assert other.rows.tolist() == picked(given["out"] / "for-target") != picked(results)
    assert list(map(len, batches)) == [1, 1]
    with pytest.raises(GradattrError, match="(?s)warmup.*name="):
        gradattr.run(recipe, max_length=10, **given)


def test_under_torchrun_with_exact_scores(tmp_path, given, by_hand):
    (tmp_path / "recipe.yaml").write_text(RECIPE.replace("mean", "mean, exact: true"))
    words = ["--nproc-per-node=2", f"--master-port={free_port()}", COMMAND_LINE, "run", "recipe.yaml", *flags(given)]
    (code,), (output,) = Job(torchrun, words, tmp_path).wait()
    assert code == 0, output
    expected = gradattr.score(*by_hand, aggregate="mean", exact=True, data=ROWS, target_data=token_rows(2, seed=1))
    assert np.load(given["out"] / "for-task" / "scores.npy") == pytest.approx(np.asarray(expected), abs=1e-3)
    assert picked(given["out"] / "for-task") == [item.row for item in expected.top()[:3]]
    assert output.count("Selected 3 of 12 rows") == 1 and "2 ranks (ddp" in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count", "cuont", "select: .*cuont.*count"),
        ("count: 3", "count: 3, fraction: 0.1", "select: .*fraction"),
        ("select:", "selcet:", "selcet"),
        ("{aggregate: mean}", "mean", "score"),
        ("aggregate: mean", "top_k: 1", "aggregate"),
        ("count: 3", "count: 3, quota: true", "quota.*aggregate"),
        ("mean", "mean, proj_dim: 8", "proj_dim"),
        ("mean", "mean, target_memory: 8", "exact"),
        ("mean", "mean, exact: true, transform: adam", "transform"),
        ("mean", "group-max, group_by: topic", "topic"),
        ("max_length: 20", "epochs: 2", "epochs.*train"),
        ("max_length: 20", "trust_remote_code: true", "trust_remote_code"),
        ("adam", "adam, max_length: 8", "collect: max_length"),
        ("adam", "adam, overwrite: true", "overwrite"),
        ("adam", "adam, lora_rank: 2", "lora_rank"),
    ],
)
def test_a_mistake_in_any_step_is_refused_before_the_first(tmp_path, given, old, new, message):
    (tmp_path / "recipe.yaml").write_text(RECIPE.replace(old, new))
    with pytest.raises(GradattrError, match=message):
        gradattr.run(tmp_path / "recipe.yaml", **given)
    assert not given["out"].exists()


def test_the_documented_recipe_runs(tmp_path, given):
    (recipe := tmp_path / "mine.yaml").write_text(
        (ROOT / "docs/select.md").read_text().split("```yaml")[1].split("```")[0]
    )
    targets = [row | {"task": task} for row, task in zip(ROWS, "aab", strict=False)]
    selection = gradattr.run(recipe, max_length=20, **given | {"target": targets})
    written = pyarrow.parquet.read_table(given["out"] / "for-target" / "chosen.parquet").to_pylist()
    assert [row["input_ids"] for row in written] == [ROWS[row]["input_ids"] for row in selection.rows]
    assert len(written) == len(ROWS)


def test_out_must_be_a_folder(given):
    with pytest.raises(GradattrError, match="pool.jsonl"):
        gradattr.run("run/quick", **given | {"out": given["data"]})


def test_flags_override_sections_which_override_the_top(tmp_path, given):
    (recipe := tmp_path / "recipe.yaml").write_text("dtype: bfloat16" + RECIPE.replace("adam", "adam, dtype: float32"))
    for extra, expected in [({}, ["bfloat16", "float32"]), ({"dtype": "float16"}, ["float16", "float16"])]:
        values = read_steps(recipe, given | extra).values
        assert [values[name]["dtype"] for name in ("train", "collect")] == expected


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/run/*")), ids=lambda path: path.stem)
def test_shipped_recipes_run(given, path):
    selection = gradattr.run(f"run/{path.stem}", **given | {"data": token_rows(20, longest=8)})
    scores = np.load(given["out"] / "for-task" / "scores.npy").reshape(20, -1)
    assert selection.rows.tolist() == [scores[:, 0].argmax()]  # where targets take turns, the first picks
