"""Work that goes on at once: two batches, writing beside computing, and tokenising beside loading and computing."""

import json
import threading

import numpy as np
import pytest
import torch

import gradattr
from gradattr.collection import ahead, early, engine, run
from gradattr.gradients.lean import block
from gradattr.store import Writer
from projectors import Sketch
from tests.collection.held_up import tokenising_held_up
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.gradients.test_llama import snapshot
from tests.tiny import tiny_model, token_rows

ROWS = [{key: [5, 6, 7, *numbers] for key, numbers in row.items()} for row in token_rows(20) + token_rows(1, 3, 200)]
OPTIONS = {"projector": "sketch", "proj_dim": 64, "batch_tokens": 50}
PATIENCE = 60


@pytest.fixture
def threads(monkeypatch):
    """With two of torch's threads: the name of the thread that computes each batch, and how many it may use."""
    before, seen, launch = torch.get_num_threads(), [], engine.Engine.launch

    def noting(*arguments):
        seen.append((threading.get_ident(), torch.get_num_threads()))
        return launch(*arguments)

    monkeypatch.setattr(engine.Engine, "launch", noting)
    torch.set_num_threads(2)
    yield seen
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 2 and not [thread for thread in threading.enumerate() if thread.name.startswith("gradattr")]


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}, {"transform": "sign"}])
@pytest.mark.parametrize("lora", [False, True])
def test_two_lanes_give_autograds_rows_every_time(tmp_path, threads, lora, options):
    model = with_lora(tiny_model()) if lora else tiny_model(tie_word_embeddings=True)
    shapes = {
        name.replace("base_model.model.", "").replace(".default", ""): p.shape
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    sketch, exact = Sketch(shapes, 64, 0), torch.from_numpy(exact_rows(model, ROWS))
    buffer = sketch.zeros(len(ROWS), "cpu")
    for name, gradient in zip(shapes, exact.split([shape.numel() for shape in shapes.values()], 1), strict=True):
        sketch.add_dense(buffer, name, gradient.sign() if "transform" in options else gradient)
    before = snapshot(model)
    rows = whole_rows(tmp_path, model, ROWS, **OPTIONS | options)
    assert_rows_equal(rows, sketch.finish(buffer), 0.05 if "transform" in options else 1e-5)
    # The long row runs alone, on both threads.
    assert threads[0] == (threading.get_ident(), 2) and {count for _, count in threads[1:]} == {1}
    assert len(set(threads[1:])) == 2 and snapshot(model) == before
    assert np.array_equal(whole_rows(tmp_path, model, ROWS, **OPTIONS | options), rows)


def test_a_callers_hook_stays_in_the_callers_thread(tmp_path, threads):
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda *_: None)
    whole_rows(tmp_path, model, ROWS, **OPTIONS)
    assert set(threads) == {(threading.get_ident(), 2)}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_in_a_lane_ends_the_run_which_then_resumes(tmp_path, monkeypatch, capsys, threads, error):
    model, backward = tiny_model(), block.Block.backward

    def failing(*arguments, **more):
        if len(threads) > 6:
            raise error
        return backward(*arguments, **more)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(block.Block, "backward", failing)
        gradattr.collect(model, ROWS, out=tmp_path / "store", store_dtype="float32", **OPTIONS)
    resumed = gradattr.collect(model, ROWS, out=tmp_path / "store", store_dtype="float32", **OPTIONS)
    assert "of 21 rows to compute" in capsys.readouterr().err
    assert_rows_equal(resumed, whole_rows(tmp_path, model, ROWS, **OPTIONS))


def test_a_batch_is_computed_while_the_one_before_is_written(tmp_path, monkeypatch):
    launches, launch, add, waited = threading.Semaphore(0), engine.Engine.launch, Writer.add, []

    def slow_add(*arguments):
        if not waited:
            waited.extend(launches.acquire(timeout=PATIENCE) for _ in range(2))
        add(*arguments)

    monkeypatch.setattr(engine.Engine, "launch", lambda *arguments: launches.release() or launch(*arguments))
    monkeypatch.setattr(Writer, "add", slow_add)
    model = tiny_model()
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, batch_tokens=50), exact_rows(model, ROWS))
    assert waited == [True, True]


@pytest.fixture
def slow_file(tmp_path, monkeypatch):
    """A file whose tokenising cannot start until the engine is being built."""
    building, build, tokenise = threading.Event(), run.build_engine, run.tokenise
    monkeypatch.setattr(ahead, "HEAD_START_SECONDS", 0.01)
    monkeypatch.setattr(run, "build_engine", lambda *arguments: building.set() or build(*arguments))
    monkeypatch.setattr(run, "tokenise", lambda *args, **more: building.wait(PATIENCE) and tokenise(*args, **more))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return tmp_path / "rows.jsonl"


def test_a_large_file_is_tokenised_while_the_model_loads(tmp_path, llama_folder, slow_file):
    rows = whole_rows(tmp_path, llama_folder, slow_file, device="cpu")
    assert_rows_equal(rows, exact_rows(tiny_model(tie_word_embeddings=True), ROWS))


def test_a_late_bad_row_is_still_refused_before_any_store_is_made(tmp_path, llama_folder, slow_file):
    slow_file.write_text(slow_file.read_text() + '{"input_ids": [1, 99999]}\n')
    with pytest.raises(gradattr.GradattrError, match="line 22.*outside the model's embedding"):
        whole_rows(tmp_path, llama_folder, slow_file)
    assert list(tmp_path.iterdir()) == [slow_file]


@pytest.fixture
def collect_file(tmp_path, llama_folder):
    """Collects ROWS from a file, with an empty row among the first, and any further rows."""

    def collect(name, *more, **options):
        rows = [ROWS[0], {"input_ids": [5, 6], "labels": [-100, -100]}, *ROWS[1:], *more]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = {"projector": "none", "batch_tokens": 50, "device": "cpu"} | options
        return gradattr.collect(llama_folder, tmp_path / "rows.jsonl", out=tmp_path / name, **options)

    return collect


@pytest.mark.parametrize("until_batches", [1, 6])
@pytest.mark.parametrize("transform", ["none", "sign"])
def test_the_first_rows_are_computed_while_the_rest_are_tokenised(collect_file, until_batches, transform):
    with tokenising_held_up(window=7, until_batches=until_batches) as batches:
        store = collect_file("early", transform=transform)
    with tokenising_held_up(window=7, until_batches=0, devices=()) as usual_batches:
        usual = collect_file("usual", transform=transform)
    assert batches == usual_batches and np.array_equal(store, usual)
    assert np.array_equal(store.facts().loss, usual.facts().loss, equal_nan=True)
    if transform == "none":
        assert_rows_equal(np.delete(store, 1, 0), exact_rows(tiny_model(tie_word_embeddings=True), ROWS))


def test_a_bad_row_after_early_ones_leaves_no_store(tmp_path, collect_file):
    with tokenising_held_up(window=7, until_batches=2), pytest.raises(gradattr.GradattrError, match="line 23.*outside"):
        collect_file("store", {"input_ids": [1, 99999]})
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_early_rows_are_few_and_none_is_computed_twice(monkeypatch, collect_file):
    monkeypatch.setattr(early, "_HELD_NUMBERS", 64 * 9)
    for name, options, counts in [("a", {}, range(6, 10)), ("a", {}, [0]), ("b", {"part": "1/2"}, [0])]:
        found = []
        with tokenising_held_up(window=7, until_batches=None), monkeypatch.context() as patch:
            patch.setattr(run, "fill", lambda *args, fill=run.fill, found=found: found.extend(args[-1]) or fill(*args))
            collect_file(name, **OPTIONS | options)
        assert sum(len(computed.rows) for computed in found) in counts
