"""However a run is cut short or divided, the finished store is that of a clean run."""

import resource
import runpy
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError, cli, open_store
from tests.collection.processes import (
    ROWS,
    Job,
    assert_same_store,
    at_batch,
    collect_words,
    failure_of,
    fill_the_disk,
    on_batches,
    pause,
    run,
    send,
    signal_each_commit,
    throw,
    wait_for,
    write_rows,
)
from tests.launch import ROOT

ROW_BY_ROW = ("--batch-size", 1)
both_forms = pytest.mark.parametrize("name", ["train", "train.npy"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl")


@pytest.fixture(scope="module")
def words(llama_folder, data):
    return partial(collect_words, llama_folder, data)


@pytest.fixture(scope="module")
def clean(words, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean") / "train"
    cli.main(words(out))
    return out


def rows_computed(words):
    counts = []
    with on_batches(lambda ids: counts.append(len(ids))):
        cli.main(words)
    return sum(counts)


def assert_explained(printed, *phrases):
    assert all(phrase in printed for phrase in phrases) and "Traceback" not in printed, printed


@pytest.mark.parametrize(("name", "number"), [("train", signal.SIGTERM), ("train.npy", signal.SIGINT)])
def test_a_signal_keeps_the_finished_rows(words, clean, tmp_path, name, number):
    command = words(tmp_path / name, *ROW_BY_ROW)
    codes, (printed,) = run(command, mishaps={0: partial(at_batch, 5, send, number)})
    assert codes == [130]
    assert_explained(printed)
    with pytest.raises(GradattrError, match=name):
        open_store(tmp_path / name)
    assert rows_computed(command) == ROWS - 5
    assert_same_store(tmp_path / name, clean)


@pytest.mark.parametrize(("first_batch", "kept"), [(None, 4), (3, 3)], ids=["in a commit", "and again on the way out"])
def test_no_signal_cuts_the_last_commit_short(words, clean, tmp_path, first_batch, kept):
    command = words(tmp_path / "train", *ROW_BY_ROW, "--shard-rows", 4)
    codes, (printed,) = run(command, mishaps={0: partial(signal_each_commit, signal.SIGTERM, first_batch)})
    assert codes == [130] and not list(tmp_path.rglob("*.tmp"))
    assert_explained(printed)
    assert rows_computed(command) == ROWS - kept
    assert_same_store(tmp_path / "train", clean)


def test_sigterm_ends_a_script_once_its_rows_are_saved(llama_folder, data, words, tmp_path):
    options = {"out": tmp_path / "train", "proj_dim": 64, "store_dtype": "float32", "batch_size": 1, "device": "cpu"}
    script = partial(gradattr.collect, llama_folder, data, **options)
    assert Job(script, mishaps={0: partial(at_batch, 5, send, signal.SIGTERM)}).wait()[0] == [-signal.SIGTERM]
    assert rows_computed(words(tmp_path / "train")) == ROWS - 5


def test_the_callers_signal_handler_is_left_in_charge(llama_folder, data, tmp_path):
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with at_batch(0, send, signal.SIGTERM):
            assert len(gradattr.collect(llama_folder, data, out=tmp_path / "train", proj_dim=64)) == ROWS
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [signal.SIGTERM] and signal.getsignal(signal.SIGINT) in (
        signal.default_int_handler,
        signal.SIG_IGN,
    )


def test_resume_after_sigkill_with_other_ranks_and_modes(words, clean, tmp_path):
    out, shards = tmp_path / "train.npy", []
    command = words(out, *ROW_BY_ROW, "--shard-rows", 1)
    for ranks, mode, victim in [(1, None, 0), (2, "fsdp", 1), (3, "ddp", 0), (2, "zero", 0)]:
        more = ["--parallel", mode] if mode else []
        codes, printed = run(command + more, ranks, {victim: partial(at_batch, 1, send, signal.SIGKILL)})
        for rank in range(ranks):
            assert codes[rank] == (-signal.SIGKILL if rank == victim else 2), printed
            assert_explained(printed[rank], *["rank"] * (rank != victim))
        shards.append(len(list(tmp_path.rglob("shard-*"))))
    assert shards == [1, 3, 6, 8]
    assert rows_computed(words(out)) == ROWS - 8
    assert_same_store(out, clean)


@pytest.mark.parametrize(("mode", "rank"), [("ddp", 1), ("fsdp", 0), ("zero", 1)])
def test_running_out_of_memory_on_one_rank_ends_all(words, clean, tmp_path, mode, rank):
    """A replica gives up on a single row, and sharded ranks on any batch."""
    more = ROW_BY_ROW if mode == "ddp" else ("--batch-size", 2)
    mishaps = {rank: partial(at_batch, 1, throw, torch.OutOfMemoryError())}
    codes, printed = run(words(tmp_path / "train", *more, "--parallel", mode), 2, mishaps)
    assert codes == [2, 2], printed
    assert_explained(printed[rank], "Out of memory", "--max-length" if mode == "ddp" else "--batch-tokens")
    assert_explained(printed[1 - rank], "Out of memory" if mode == "ddp" else "rank")
    assert rows_computed(words(tmp_path / "train")) == ROWS - 2 * more[1]
    assert_same_store(tmp_path / "train", clean)


@pytest.mark.parametrize(("allocator", "transform"), [("cuda", "none"), ("cpu", "sign")])
def test_out_of_memory_halves_the_batch(words, tmp_path, capsys, allocator, transform):
    """It strikes late in the backward pass, when the rows' buffers are already partly filled."""

    def exhaust(_):
        torch.empty(1 << 60, dtype=torch.uint8) if allocator == "cpu" else throw(torch.OutOfMemoryError())

    def hook(module, inputs):
        if type(module).__name__ == "LlamaDecoderLayer" and inputs[0].shape[:2].numel() > 100:
            inputs[0].register_hook(exhaust)

    cli.main(words(tmp_path / "clean", "--transform", transform))
    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        cli.main(words(tmp_path / "train", "--transform", transform))
    assert "--batch-tokens" in capsys.readouterr().err
    assert_same_store(tmp_path / "train", tmp_path / "clean")


@both_forms
def test_parts_fill_one_store_and_its_targets(words, clean, tmp_path, capsys, name):
    out, target = tmp_path / name, write_rows(tmp_path / "target.jsonl", 2)
    command = words(out, "--target", target, "--target-out", tmp_path / f"target-{name}")
    assert rows_computed([*command, "--part", "3/3"]) >= ROWS // 3
    assert failure_of(["info", str(out), "--verify"]) == 2
    jobs = [Job(cli.main, [*command, "--part", "1/3"]), Job(cli.main, [*command, "--part", "2/3"], ranks=2)]
    for codes, printed in [job.wait() for job in jobs]:
        assert not any(codes), printed
    assert_same_store(out, clean)
    assert np.allclose(open_store(tmp_path / f"target-{name}"), np.asarray(open_store(clean))[:2], atol=1e-4)
    assert rows_computed([*command, "--part", "2/3"]) == 0 and not list(tmp_path.glob("*.work"))


def test_a_second_writer_of_the_same_rows_is_refused(words, clean, tmp_path, capsys):
    out, flag = tmp_path / "train", tmp_path / "paused"
    first = Job(cli.main, words(out, "--part", "1/2"), mishaps={0: partial(at_batch, 0, pause, flag)})
    wait_for(flag, first.processes[0].is_alive)
    for more in (["--part", "1/2"], ["--part", "3/4"], [], ["--overwrite"]):
        assert failure_of(words(out, *more)) == 2
        assert_explained(capsys.readouterr().err, "1/2")
    codes, printed = run(words(out, "--part", "1/2", "--parallel", "fsdp"), 2)
    assert codes == [2, 2] and all("1/2" in text for text in printed)
    cli.main(words(out, "--part", "2/2"))
    flag.unlink()
    assert first.wait()[0] == [0]
    assert_same_store(out, clean)


@both_forms
def test_a_full_or_read_only_disk(words, clean, tmp_path, name):
    command = words(tmp_path / name, *ROW_BY_ROW, "--shard-rows", 2)
    codes, (printed,) = Job(fill_the_disk, command, tmp_path / name, clean).wait()
    if codes == [77]:
        pytest.skip("needs user namespaces, to mount a small disk")
    assert codes == [0], printed
    assert_explained(printed, "No space left on device", "Read-only file system")
    assert f"{ROWS - 4} of {ROWS} rows to compute" in printed and f"2 of {ROWS} rows to compute" in printed


def test_an_export_that_finds_no_room_is_all_that_is_repeated(words, tmp_path):
    cli.main(words(clean := tmp_path / "clean", dim=4096))
    command = words(tmp_path / "train.npy", "--shard-rows", 2, dim=4096)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))  # between a shard and the array
    codes, (printed,) = run(command, mishaps={0: limit})
    assert codes == [2] and not (tmp_path / "train.npy").exists()
    assert_explained(printed, "train.npy")
    assert rows_computed(command) == 0
    assert_same_store(tmp_path / "train.npy", clean)


@both_forms
def test_overwrite_keeps_the_old_result_until_the_new_is_whole(words, clean, tmp_path, name):
    out = tmp_path / name
    cli.main(words(out))
    for mistake in (["--params", "nothing"], ["--adapter", tmp_path / "none"], ["--transform", "adam"]):
        assert failure_of(words(out, "--overwrite", *mistake)) == 2
        assert_same_store(out, clean)
    command = words(out, "--overwrite", "--seed", 1, *ROW_BY_ROW)
    with at_batch(5, throw, KeyboardInterrupt()):
        assert failure_of(command) == 130
    assert_same_store(out, clean)
    assert rows_computed(command) == ROWS - 5 and open_store(out).header.projection.seed == 1


def test_overwrite_leaves_other_files_alone(words, tmp_path):
    np.save(tmp_path / "mine.npy", np.ones(3))
    for out in (tmp_path, tmp_path / "mine.npy"):
        assert failure_of(words(out, "--overwrite")) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine.npy"] and np.load(tmp_path / "mine.npy").sum() == 3


@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_a_damaged_shard_is_found_and_recomputed_alone(words, clean, tmp_path, damage):
    out = tmp_path / "train"
    cli.main(words(out, "--shard-rows", 4))
    hurt, *others = sorted(out.rglob("shard-*"))
    content, kept = bytearray(hurt.read_bytes()), [path.read_bytes() for path in others]
    hurt.unlink()
    if damage == "altered":
        vectors = [row.tobytes() for row in np.asarray(open_store(clean))]
        content[max(map(content.find, vectors)) + 1] ^= 1
    if damage != "missing":
        hurt.write_bytes(content if damage == "altered" else content[:-100])
    assert failure_of(["info", str(out), "--verify"]) == 2 and failure_of(["score", str(out), str(clean)]) == 2
    assert rows_computed(words(out)) == 4 and [path.read_bytes() for path in others] == kept
    assert failure_of(["info", str(out), "--verify"]) == 0
    assert_same_store(out, clean)


@both_forms
def test_added_rows_are_appended(llama_folder, words, clean, tmp_path, capsys, name):
    out = tmp_path / name
    cli.main(collect_words(llama_folder, write_rows(tmp_path / "first.jsonl", 7), out))
    assert failure_of(collect_words(llama_folder, write_rows(tmp_path / "other.jsonl", seed=1), out)) == 2
    assert "row 0" in capsys.readouterr().err
    assert rows_computed(words(out, "--part", "1/2")) + rows_computed(words(out, "--part", "2/2")) == ROWS - 7
    assert_same_store(out, clean)


def test_a_gradient_that_is_not_finite_is_flagged(words, tmp_path, capsys, monkeypatch):
    def poisoned(layer, ids, embed=torch.nn.Embedding.forward):
        factors = torch.tensor([torch.nan] + [1] * (ROWS - 1))[:, None, None] if len(ids) == ROWS else 1
        return embed(layer, ids) * factors

    clean, in_one_batch = tmp_path / "clean", ["--batch-tokens", 40 * ROWS]
    cli.main(words(clean, *in_one_batch))
    monkeypatch.setattr(torch.nn.Embedding, "forward", poisoned)
    cli.main(words(tmp_path / "train.npy", *in_one_batch))
    assert "not finite" in capsys.readouterr().err
    vectors, flagged = np.load(tmp_path / "train.npy"), open_store(tmp_path / "train.npy").facts().flags != 0
    assert flagged.sum() == 1 and not vectors[flagged].any()
    assert np.array_equal(vectors[~flagged], np.asarray(open_store(clean))[~flagged])


def test_a_model_under_device_map_is_taken_as_it_is(llama_folder, data, clean, tmp_path):
    """With the hooks that move tensors between devices, though here there is only one."""
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    places = dict.fromkeys(["model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    dispatch_model(model, places, force_hooks=True)
    forwards = [module.forward for module in model.modules()]
    store = gradattr.collect(model, data, out=tmp_path / "train", proj_dim=64, store_dtype="float32")
    assert_same_store(store.path, clean)
    assert store.header.checkpoints[0].weights == open_store(clean).header.checkpoints[0].weights
    assert hasattr(model, "_hf_hook") and forwards == [module.forward for module in model.modules()]


@pytest.mark.parametrize("offloaded", [["model.layers.1"], ["model.embed_tokens", "lm_head"]])
def test_offloaded_weights_are_refused(llama_folder, data, tmp_path, offloaded):
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    places = {name: "disk" if name in offloaded else "cpu" for name in names}
    model = AutoModelForCausalLM.from_pretrained(llama_folder, device_map=places, offload_folder=tmp_path / "disk")
    with pytest.raises(GradattrError, match=f"{offloaded[0]}.*parallel=.fsdp"):
        gradattr.collect(model, data, out=tmp_path / "train")
    assert not (tmp_path / "train").exists()


def run_script(*words):
    sys.argv = list(map(str, words))
    runpy.run_path(sys.argv[0], run_name="__main__")


def test_a_quick_cut_of_the_fault_run():
    codes, (printed,) = Job(run_script, ROOT / "benchmarks/quality/kills.py", "--kills", 8).wait()
    assert codes == [0] and "8 of 8 resumed stores equal the clean one" in printed, printed
    assert "1 in the writing thread, 1 in the first worker, 1 in the second worker" in printed
    assert "kept all 0 rows" not in printed
