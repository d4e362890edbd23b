"""Work that goes on at once: two batches, and writing beside computing."""

import threading

import numpy as np
import pytest
import torch

import gradattr
from gradattr.store.writer import Writer
from projectors import Sketch
from tests.collector_internals import watch_batches, watch_fused_blocks
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.tiny import tiny_model, token_rows

ROWS = [{key: [5, 6, 7, *numbers] for key, numbers in row.items()} for row in token_rows(20) + token_rows(1, 3, 200)]
OPTIONS = {"projector": "sketch", "proj_dim": 64, "batch_tokens": 50}
PATIENCE = 60


def snapshot(model):
    weights = [(p.requires_grad, id(p.grad), len(p._post_accumulate_grad_hooks or ())) for p in model.parameters()]
    modules = [(name, type(m), m.training, sorted(vars(m)), len(m._forward_hooks)) for name, m in model.named_modules()]
    return weights, modules, [getattr(module, "gradient_checkpointing", None) for module in model.modules()]


@pytest.fixture
def threads(monkeypatch):
    """With two of torch's threads: the name of the thread that computes each batch, and how many it may use."""
    before, seen = torch.get_num_threads(), []
    watch_batches(monkeypatch, lambda *_: seen.append((threading.get_ident(), torch.get_num_threads())))
    torch.set_num_threads(2)
    yield seen
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 2 and not [thread for thread in threading.enumerate() if thread.name.startswith("gradattr")]


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}, {"transform": "sign"}])
@pytest.mark.parametrize("lora", [False, True])
def test_two_worker_threads_give_autograds_rows_every_time(tmp_path, threads, lora, options):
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


def test_a_fit_and_a_session_work_beside_worker_threads(tmp_path, threads):
    model = tiny_model()
    store = gradattr.collect(model, ROWS, out=tmp_path / "store", transform="ekfac", **OPTIONS)
    with gradattr.session(store, model, data=ROWS, batch_tokens=50) as session:
        scores = session.score(ROWS)
        assert session.explain(20, ROWS[20]).score == pytest.approx(1, abs=1e-4)
    assert np.diag(scores) == pytest.approx(1, abs=1e-3)
    assert {count for _, count in threads} == {1, 2}


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_in_a_worker_thread_ends_the_run_which_then_resumes(tmp_path, monkeypatch, capsys, threads, error):
    model = tiny_model()

    def fail():
        if len(threads) > 6:
            raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        watch_fused_blocks(patch, fail)
        gradattr.collect(model, ROWS, out=tmp_path / "store", store_dtype="float32", **OPTIONS)
    resumed = gradattr.collect(model, ROWS, out=tmp_path / "store", store_dtype="float32", **OPTIONS)
    assert "of 21 rows to compute" in capsys.readouterr().err
    assert_rows_equal(resumed, whole_rows(tmp_path, model, ROWS, **OPTIONS))


def test_a_batch_is_computed_while_the_one_before_is_written(tmp_path, monkeypatch):
    launches, add, waited = threading.Semaphore(0), Writer.add, []

    def slow_add(*arguments):
        if not waited:
            waited.extend(launches.acquire(timeout=PATIENCE) for _ in range(2))
        add(*arguments)

    watch_batches(monkeypatch, lambda *_: launches.release())
    monkeypatch.setattr(Writer, "add", slow_add)
    model = tiny_model()
    assert_rows_equal(whole_rows(tmp_path, model, ROWS, batch_tokens=50), exact_rows(model, ROWS))
    assert waited == [True, True]
