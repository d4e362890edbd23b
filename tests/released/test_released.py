"""Files that earlier releases wrote still open, and programs that follow their docs still give the same results.

Release 0.1.0 wrote files/, with the script that `git show b1ba5e9:tests/released/make.py` prints. Never regenerate
them: a failure here means that users' files or scripts would break, so fix the code.
"""

import inspect
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradattr
import projectors
from tests.released import cases
from tests.released.make_trace import TRACE_OPTIONS

FILES = Path(__file__).parent / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text())
MADE_IN = "/tmp/gradattr-0.1.0"

# Shares of the largest number in a list. Another CPU may round a float16, or a code of 8 bits, the other way.
READ, COMPUTED, ROUNDED = 1e-5, 2e-4, 2e-3
BY_FORMAT = {"float32": COMPUTED, "int8": 1e-2}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Work in a copy. The paths in its records lead nowhere, as after a move to another machine."""
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files", symlinks=True))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture(scope="module")
def loaded():
    return AutoModelForCausalLM.from_pretrained(FILES / "model"), AutoTokenizer.from_pretrained(FILES / "model")


def is_vector(items):
    """A row or a column of floats."""
    cells = [item[0] if isinstance(item, list) and len(item) == 1 else item for item in items]
    return bool(cells) and all(isinstance(cell, float) for cell in cells)


def assert_same(actual, expected, tolerance, where="result"):
    """Floats are close, and all else is equal."""
    actual = cases.as_json(actual)
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{where}.{key}")
    elif isinstance(expected, list) and not is_vector(expected):
        assert len(actual) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(actual[index], item, tolerance, f"{where}[{index}]")
    elif isinstance(expected, (float, list)):
        margin = tolerance * np.abs(np.nan_to_num(expected)).max()
        np.testing.assert_allclose(np.array(actual, float), expected, rtol=0, atol=margin, err_msg=where, strict=True)
    else:
        assert actual == expected, where


def assert_rows(store, name):
    tolerance = BY_FORMAT.get(store.header.number_format, ROUNDED)
    assert_same(cases.rows_of(store), EXPECTED["stores"][name], tolerance)


def written(pattern):
    """Files that match, each with what changes if it is written again."""
    actual = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path().glob(pattern) if path.is_file()}
    assert actual, pattern
    return actual


def assert_kept(before):
    assert {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in before} == before


@pytest.mark.parametrize("package", EXPECTED["names"])
def test_every_name_is_exported(package):
    module = import_module(package)
    for name in EXPECTED["names"][package]:
        assert hasattr(module, name), name


@pytest.mark.parametrize("name", EXPECTED["signatures"])
def test_every_documented_argument_is_accepted(name):
    package, function = name.split(".")
    signature = inspect.signature(getattr(import_module(package), function))
    released, dropped = EXPECTED["signatures"][name], NEVER_USED.get(function, ())
    assert list(signature.parameters)[: len(released["positional"])] == released["positional"]
    keywords = {key for key in released["defaults"] if f"--{key.replace('_', '-')}" not in dropped}
    assert keywords <= signature.parameters.keys()


# These were accepted and ignored, and are no longer offered.
OF_TARGETS = ["span-column", "weight-column", "chunk-length", "keep-bad-rows", "response-column", "response-template"]
NEVER_USED = {"trace": [f"--target-{name}" for name in (*OF_TARGETS, "file-options")], "doctor": ["--tokenizer"]}


@pytest.mark.parametrize("command", EXPECTED["flags"])
def test_every_flag_has_its_choices(command):
    actual = cases.flags(command)
    for flag, choices in EXPECTED["flags"][command].items():
        if flag not in NEVER_USED.get(command, ()):
            assert set(actual[flag]) >= set(choices), flag


def test_results_have_their_documented_members(files):
    store, scores = gradattr.open_store("stores/plain"), cases.score("cosine")
    evaluation = gradattr.evaluate("lds", out="lds")
    with gradattr.session(store, **cases.SETS) as session:
        explanation = session.explain(0, prompt="a", reply="b")
    results = {
        "store": store,
        "header": store.header,
        "header, as given": store.header,
        "checkpoint": store.header.checkpoints[0],
        "scores": scores,
        "ranking": scores.top()[:2],
        "ranked row": scores.top()[0],
        "ends": scores.ends(),
        "selection": gradattr.select("scores/mean.npy", "train.jsonl", count=1),
        "session": session,
        "explanation": explanation,
        "evaluation": evaluation,
        "estimate": evaluation.estimates["bm25"],
        "sketch": projectors.Sketch({"w": (4, 4)}, 4, 0),
        "rademacher": projectors.Rademacher({"w": (4, 4)}, 4, 0),
        "whole": projectors.Whole({"w": (4, 4)}),
    }
    for name, released in EXPECTED["members"].items():
        result, attribute = name.split(".")
        member = getattr(results[result], attribute)
        # The docs pass a projector's arguments only by position, as `cases.projected` does.
        if released and not attribute.startswith("_") and not isinstance(results[result], projectors.Projector):
            assert released["defaults"].keys() <= inspect.signature(member).parameters.keys(), name


@pytest.mark.parametrize("name", EXPECTED["projected"])
def test_a_seed_gives_the_same_projection(name):
    assert_same(cases.projected(name), EXPECTED["projected"][name], READ)


@pytest.mark.parametrize("name", EXPECTED["readings"])
def test_data_has_the_same_hashes_and_fingerprint(name, loaded, tmp_path, monkeypatch):
    shutil.copytree(FILES / "data", tmp_path / "data")
    shutil.copy(FILES / "broken.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)
    options = cases.READINGS.get(name, {"data": f"data/{name}"})
    assert cases.as_json(cases.reading(options, *loaded)) == EXPECTED["readings"][name]


@pytest.mark.parametrize("name", cases.STORES)
def test_a_store_is_read_scored_resumed_and_matched_by_new_ones(name, files):
    path = f"stores/{name}"
    pattern = f"{path}*" if name.endswith(".npy") else f"{path}/**/*"
    before = written(pattern)
    expected_scores = EXPECTED["store scores"][name]
    gradattr.info(path, verify=True)
    assert_same(cases.rows_of(gradattr.open_store(path)), EXPECTED["stores"][name], READ)
    assert_same(cases.scores_of(gradattr.score(path, f"targets/{name}")), expected_scores, COMPUTED)
    np.testing.assert_array_equal(gradattr.export(path, out="exported.npy"), gradattr.open_store(path))

    gradattr.collect(out=path, **cases.store_options(name))
    assert written(pattern).keys() == before.keys()
    assert_kept({file: state for file, state in before.items() if ".locks" not in file.parts})

    targets = cases.collect_targets(name, f"new-targets/{name}")
    assert_same(cases.rows_of(targets), cases.as_json(cases.rows_of(gradattr.open_store(f"targets/{name}"))), ROUNDED)
    np.testing.assert_allclose(np.asarray(gradattr.score(path, targets)), expected_scores["scores"], atol=ROUNDED)

    if "ekfac" not in name:  # see the next test
        store = gradattr.collect(out=f"new/{name}", **cases.store_options(name))
        assert_rows(store, name)
        scores = np.asarray(gradattr.score(store, f"targets/{name}"))
        np.testing.assert_allclose(scores, expected_scores["scores"], atol=ROUNDED)


def test_fitting_afresh_gives_the_same_ekfac(files):
    """Eigenvectors have no fixed sign, so the fits are compared by what they do to unprojected scores."""
    new = gradattr.collect(out="new", **cases.store_options("ekfac"))
    actual = []
    for store in (new, "stores/ekfac"):
        with gradattr.session(store, **cases.SETS) as session:
            actual.append([session.explain(row, "target.jsonl", metric="dot").score for row in (0, 3, 7)])
    assert_same(*actual, ROUNDED)


@pytest.mark.parametrize("name", cases.UNFINISHED)
def test_an_unfinished_store_resumes(name, files):
    finished, path = cases.UNFINISHED[name][0], f"stores/{name}"
    with pytest.raises(gradattr.GradattrError, match="unfinished"):
        gradattr.open_store(path)
    before = {} if name.endswith(".npy") else written(f"{path}/shards-1/*")
    store = gradattr.collect(out=path, **cases.store_options(finished))
    assert_kept(before)
    assert_rows(store, finished)  # a row that was computed again would be in two shards
    assert gradattr.score(store, f"targets/{finished}").shape == (8, 3)


def test_an_rms_store_resumes_where_sqrt_rounds_differently(files, monkeypatch):
    sqrt = torch.Tensor.sqrt
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda tensor: sqrt(tensor) * (1 + 2**-23))
    assert_rows(gradattr.collect(out="stores/stopped-series", **cases.store_options("series")), "series")
    assert_rows(gradattr.collect(out="stores/rms.npy", **cases.store_options("rms.npy")), "rms.npy")


def test_the_second_part_completes_the_first(files):
    before = written("stores/one-part/shards-1/*")
    assert_rows(gradattr.collect(out="stores/one-part", part="2/2", **cases.store_options("plain")), "plain")
    assert_kept(before)


def test_appended_rows_are_read(files):
    assert_rows(gradattr.open_store("stores/appended"), "plain")


@pytest.mark.parametrize("name", cases.SCORES)
def test_scores_are_the_same_and_replace_the_saved_ones(name, files):
    path = f"scores/{name}.npy"
    saved = np.load(path)
    assert cases.SCORES[name][1].get("metric", "cosine") in gradattr.info(path, verify=True)
    expected = EXPECTED["scores"][name]
    if name == "self-influence":  # it now leaves the row itself out of the covariance, which keeps the order
        saved, top = (score / (1 - score / len(saved)) for score in (saved.astype(float), np.array(expected["top"])))
        expected = expected | {"top": top.tolist(), "scores": saved.tolist()}
    assert_same(cases.scores_of(cases.score(name)), expected, COMPUTED)
    cases.score(name, out=path)
    assert_same(np.load(path), saved.tolist(), COMPUTED)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("influence", "stores/plain.npy.influence"),
        ("damped", "stores/plain/influence-*"),
        ("exact-ends", "scores/exact-ends.npy.exact/*/shards-*/*"),
        ("exact-files", "scores/exact-files.npy.exact/*/shards-*/*"),
    ],
)
def test_kept_work_is_used_again(name, pattern, files):
    before = written(pattern)
    assert_same(cases.scores_of(cases.score(name, out=f"scores/{name}.npy")), EXPECTED["scores"][name], COMPUTED)
    assert written(pattern) == before


@pytest.mark.parametrize("name", cases.SELECTIONS)
def test_saved_scores_select_the_same_rows(name, files):
    assert_same(cases.selection(name), EXPECTED["selections"][name], READ)


@pytest.mark.parametrize("name", EXPECTED["sessions"])
def test_a_session_scores_and_explains_the_same(name, files):
    assert_same(cases.session_answers(name), EXPECTED["sessions"][name], ROUNDED)


def move_run(folder):
    """A run knows its model by its path, and no option says that it has moved."""
    for path in Path(folder).glob("**/*.json"):
        path.write_text(path.read_text().replace(MADE_IN, str(Path.cwd())))


def assert_trained_like(folder, name):
    (weights,) = Path(name, "checkpoint-6").glob("*model.safetensors")
    actual, expected = load_file(Path(folder, "checkpoint-6", weights.name)), load_file(weights)
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=2e-5, err_msg=key)
    logs = [list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())) for run in (folder, name)]
    for key in ("step", "lr", "loss"):
        assert_same(*([line[key] for line in log if key in line] for log in logs), COMPUTED, key)
    assert json.loads(Path(folder, "rows.json").read_text()) == json.loads(Path(name, "rows.json").read_text())


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_finished_run_is_left_alone(name, files):
    move_run(name)
    before = written(f"{name}/checkpoint-*/*")
    assert [path.name for path in gradattr.train(out=name, **cases.RUNS[name])] == ["checkpoint-3", "checkpoint-6"]
    assert_kept(before)


@pytest.mark.parametrize("name", cases.RUNS)
def test_an_unfinished_run_resumes_to_the_same_weights(name, files):
    move_run(f"stopped-{name}")
    before = written(f"stopped-{name}/checkpoint-3/*")
    gradattr.train(out=f"stopped-{name}", **cases.RUNS[name])
    assert_kept(before)
    assert_trained_like(f"stopped-{name}", name)


@pytest.mark.parametrize("name", cases.RUNS)
def test_training_afresh_gives_the_same_weights(name, files):
    gradattr.train(out="new", **cases.RUNS[name])
    assert_trained_like("new", name)


def test_a_finished_lds_is_read_without_a_model(files):
    actual = gradattr.evaluate("lds", out="lds", scores="scores/cosine.npy")
    assert_same(actual.estimates, EXPECTED["evaluations"]["lds"], READ)


@pytest.mark.parametrize(("measure", "out"), [("lds", "lds"), ("lds", "stopped-lds"), ("selection", "selection")])
def test_an_evaluation_trains_only_what_is_missing(measure, out, files):
    before = written(f"{out}/*.npz")
    actual = gradattr.evaluate(measure, out=out, **cases.EVALUATIONS[measure])
    assert_kept(before)
    assert sorted(path.name for path in written(f"{out}/*.npz")) == sorted(p.name for p in written(f"{measure}/*.npz"))
    assert_same(actual.estimates, EXPECTED["evaluations"][measure], COMPUTED)


@pytest.mark.parametrize("measure", cases.EVALUATIONS)
def test_evaluating_afresh_gives_the_same_estimates(measure, files):
    actual = gradattr.evaluate(measure, out="new", **cases.EVALUATIONS[measure])
    assert_same(actual.estimates, EXPECTED["evaluations"][measure], COMPUTED)


def test_a_projection_is_as_accurate(files):
    assert_same(cases.projection_accuracy(), EXPECTED["projection"], COMPUTED)


def test_a_store_resumes_in_a_folder_of_shards_with_any_number(files):
    """Each --overwrite moved a store on to the next `shards-N`."""
    path = Path("stores/stopped")
    (path / "shards-1").rename(path / "shards-12")
    document = json.loads((path / "header.json").read_text())
    document["content"]["folder"] = "shards-12"
    canonical = json.dumps(document["content"], sort_keys=True, separators=(",", ":"))
    (path / "header.json").write_text(json.dumps(document | {"checksum": xxhash.xxh3_64_hexdigest(canonical.encode())}))
    before = written("stores/stopped/shards-12/*")
    assert_rows(gradattr.collect(out=path, **cases.store_options("plain")), "plain")
    assert_kept(before)


def test_trace_runs_again_in_a_released_folder(files):
    released = FILES.with_name("trace")
    shutil.copytree(released, "trace")
    chosen = gradattr.select("trace/scores.npy", data="train.jsonl", count=1)
    assert list(chosen.rows) == [np.load(released / "scores.npy").argmax()]

    before = written("trace/store/shards-1/*")
    for _ in range(2):
        gradattr.trace(out="trace", **TRACE_OPTIONS)
        assert written("trace/store/shards-1/*") == before  # the rows' gradients are reused
        scores = np.load("trace/scores.npy")
        assert scores.shape == (8,) and np.isfinite(scores).all() and scores.any()
        assert Path("trace/report.html").is_file()
        for name in ("report.html", "flagged.jsonl", "unflagged.jsonl"):  # the user may have edited these
            assert Path("trace", f"old-{name}").read_bytes() == (released / name).read_bytes()
