"""`collect` as people call it: inputs, reruns, targets, and things that have moved."""

import json
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

import gradattr
from gradattr import GradattrError
from gradattr.data import RowFlag
from tests.collector_internals import interrupt_once, set_limit, watch_batches
from tests.exact import assert_rows_equal, exact_rows, row_loss, with_lora
from tests.printed import numbers_in
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer, token_rows

ROWS = token_rows(9)
CHATS = [{"prompt": f"Say {word}.", "completion": f"{word} " * n} for n, word in enumerate(["a", "bee", "sea", "d"], 1)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_every_kind_of_input_gives_the_same_rows(tmp_path, llama_folder):
    def padded(rows):
        ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
        columns = {
            "input_ids": (ids, 2),
            "labels": (labels, -100),
            "attention_mask": (list(map(torch.ones_like, ids)), 0),
        }
        return {key: pad_sequence(values, True, filler, "left") for key, (values, filler) in columns.items()}

    expected = exact_rows(tiny_model(tie_word_embeddings=True), ROWS)
    loader = torch.utils.data.DataLoader(ROWS, batch_size=4, collate_fn=padded)
    for index, data in enumerate([write(tmp_path / "rows.jsonl", ROWS), ROWS, Dataset.from_list(ROWS), loader]):
        gradattr.collect(llama_folder, data, out=f"{index}.npy", projector="none")
        assert_rows_equal(np.load(f"{index}.npy"), expected)


def test_row_i_is_row_i_through_windows_shards_and_empty_rows(monkeypatch):
    set_limit(monkeypatch, "rows sorted together", 7)
    model, rows = tiny_model(), token_rows(23)
    rows[4] = {"input_ids": list(range(40)), "labels": [-100] * 35 + list(range(35, 40))}
    store = gradattr.collect(model, rows, out="store", projector="none", shard_rows=5, batch_size=3, max_length=30)
    expected = exact_rows(model, rows)
    expected[4] = 0
    assert_rows_equal(store, expected)
    assert store.facts().flags.tolist() == [(RowFlag.TRUNCATED | RowFlag.NO_LABELS) * (row == 4) for row in range(23)]


@pytest.mark.parametrize("projector", ["sketch", "rademacher"])
def test_a_dimension_beside_others_equals_itself_alone(llama_folder, projector, capsys):
    both = gradattr.collect(llama_folder, ROWS, out="both", proj_dim="32,100", projector=projector)
    for dim in (32, 100):
        alone = gradattr.collect(
            llama_folder,
            ROWS,
            out=f"{dim}",
            proj_dim=dim,
            projector=projector,
            block_size=99 if projector == "rademacher" else None,
        )
        assert_rows_equal(np.concatenate(list(both.blocks(dim))), alone, 1e-3)
        assert np.diag(gradattr.score(both, alone)) == pytest.approx(1, abs=1e-5)
    assert ("will take about" in capsys.readouterr().err) == (projector == "rademacher")


@pytest.mark.parametrize("out", ["store", "train.npy"])
def test_reruns_resume_do_nothing_or_are_refused(tmp_path, monkeypatch, out):
    model = tiny_model()
    expected = np.asarray(gradattr.collect(model, ROWS, out="clean", proj_dim=64))
    batches = interrupt_once(monkeypatch, after=2)
    with pytest.raises(KeyboardInterrupt):
        gradattr.collect(model, ROWS, out=out, proj_dim=64, batch_size=2)
    with pytest.raises(GradattrError, match=out):
        gradattr.score(out, "clean")
    batches.clear()
    assert_rows_equal(gradattr.collect(model, ROWS, out=out, proj_dim=64), expected, 1e-3)
    assert list(map(len, batches)) == [5]

    before = files(tmp_path)
    gradattr.collect(model, ROWS, out=out, proj_dim=64)
    for change, shown in [({"seed": 1}, " seed: 0 .* 1 "), ({"max_length": 20}, " max_length: 512 .* 20 ")]:
        with pytest.raises(GradattrError, match=shown):
            gradattr.collect(model, ROWS, out=out, proj_dim=64, **change)
    assert len(batches) == 1 and files(tmp_path) == before
    assert gradattr.collect(model, ROWS, out=out, proj_dim=32, overwrite=True).dims == (32,)


def test_a_refused_target_costs_no_training_gradient(tmp_path, llama_folder, monkeypatch):
    (tmp_path / "target.npy").write_text("someone's notes")
    batches = watch_batches(monkeypatch)
    with pytest.raises(GradattrError, match="target.npy"):
        gradattr.collect(llama_folder, ROWS, target=ROWS)
    assert not batches and (tmp_path / "target.npy").read_text() == "someone's notes"


def test_whole_gradients_check_the_disk_first(llama_folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**5, 0, 10**5))
    with pytest.raises(GradattrError, match="kB"):
        gradattr.collect(llama_folder, ROWS, projector="none")


def test_targets_inherit_tokens_but_not_rows(llama_folder):
    options = {"loss_on": "all", "max_response_length": 9, "limit": 2, "proj_dim": 16}
    train, target = gradattr.collect(llama_folder, CHATS, target=CHATS, **options)
    later = gradattr.collect(data=CHATS, like="train.npy", out="later.npy")
    shorter = gradattr.collect(data=CHATS, like="train.npy", out="shorter.npy", max_response_length=3)
    _, beside = gradattr.collect(
        llama_folder, CHATS, target=CHATS, target_out="b", target_max_response_length=2, **options
    )
    labelled = [store.facts().labelled.tolist() for store in (train, target, later, shorter, beside)]
    assert labelled == [[9] * 2, [9] * 4, [9] * 4, [3] * 4, [2] * 4]


@pytest.mark.parametrize("kind", ["full", "adapter", "fresh adapter"])
def test_like_works_after_model_data_and_store_have_all_moved(tmp_path, kind):
    old, new = tmp_path / "old", tmp_path / "new"
    options = {"model": save_tiny(old / "model"), "seed": 4, "proj_dim": 64, "chat_format": "alpaca"}
    if kind == "adapter":
        with_lora(tiny_model()).save_pretrained(old / "adapter")
        options["adapter"] = old / "adapter"
    elif kind == "fresh adapter":
        options |= {"params": "lora", "lora_rank": 2}
    gradattr.collect(data=write(old / "rows.jsonl", CHATS), out=old / "train.npy", **options)
    old.rename(new)
    with pytest.raises(GradattrError, match="(model|adapter)="):
        gradattr.collect(data=new / "rows.jsonl", like=new / "train.npy")

    places = {key: new / key for key in ("model", "adapter") if key in options}
    gradattr.collect(data=new / "rows.jsonl", like=new / "train.npy", **places)
    scores = gradattr.score(new / "train.npy", "target.npy")
    assert np.diag(scores) == pytest.approx(1, abs=1e-5) and "Say bee." in str(scores)
    before = files(new)
    gradattr.collect(data=new / "rows.jsonl", out=new / "train.npy", **options | places)
    assert files(new) == before


def test_like_refuses_other_weights_and_tokenizers(tmp_path, llama_folder):
    gradattr.collect(llama_folder, CHATS, proj_dim=16)
    other = save_tiny(tmp_path / "other", seed=1, tie_word_embeddings=True)
    with pytest.raises(GradattrError, match=r"weights: \w+ .*train\.npy, \w+"):
        gradattr.collect(other, CHATS, like="train.npy")
    retemplated = shutil.copytree(llama_folder, tmp_path / "retemplated")
    tiny_tokenizer(chat_template=None).save_pretrained(retemplated)
    (retemplated / "chat_template.jinja").unlink()
    with pytest.raises(GradattrError, match="tokenizer="):
        gradattr.collect(retemplated, CHATS, like="train.npy")
    assert not list(tmp_path.glob("target*"))


def test_like_never_inherits_consent_to_remote_code(llama_folder):
    gradattr.collect(llama_folder, ROWS, proj_dim=16, trust_remote_code=True)
    assert gradattr.collect(data=ROWS, like="train.npy").header.settings["trust_remote_code"] is False


def test_a_small_step_on_the_top_row_lowers_the_targets_loss():
    model, target = tiny_model(), token_rows(1, seed=3)
    scores = gradattr.score(*gradattr.collect(model, ROWS, target=target, projector="none"), metric="dot")
    changes = []
    for row in ROWS:
        stepped = tiny_model()
        row_loss(stepped, row).backward()
        torch.optim.SGD(stepped.parameters(), lr=1e-3).step()
        changes.append((row_loss(stepped, target[0]) - row_loss(model, target[0])).item())
    assert scores.top(0)[0][0] == np.argmin(changes) and min(changes) < 0
    assert changes == pytest.approx(-1e-3 * np.asarray(scores)[:, 0], abs=2e-5)


def test_dry_run_shows_and_writes_nothing(tmp_path, llama_folder, capsys):
    rows = [*CHATS, {"prompt": "x" * 100, "completion": "cut off"}]
    assert gradattr.collect(llama_folder, rows, dry_run=True, params="mlp", max_length=60) is None
    shown = capsys.readouterr().out
    for part in (
        "⟦bee bee <|im_end|>⟧",
        "1 truncated, 1 without labels",
        "2 x model.layers.N.mlp.up_proj.weight",
        "Disk needed",
    ):
        assert part in shown
    assert [6, 20, 9216] in map(numbers_in, shown.splitlines())  # selected tensors, all tensors, and selected weights
    assert not list(tmp_path.iterdir())


def test_a_bad_row_is_reported_before_the_model_loads_or_kept_on_request(tmp_path, llama_folder):
    data = write(tmp_path / "rows.jsonl", [*CHATS[:2], {"input_ids": [1, 10**6]}, CHATS[2]])
    store = gradattr.collect(llama_folder, data, out="kept", keep_bad_rows=True, proj_dim=16)
    assert np.asarray(store).any(1).tolist() == [True, True, False, True]
    no_weights = shutil.copytree(llama_folder, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(GradattrError, match="rows.jsonl, line 3.*1000000"):
        gradattr.collect(no_weights, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bfloat16"}, "dtype="),
        ({"adapter": "somewhere"}, "adapter="),
        ({"parallel": "fsdp"}, "parallel="),
        ({"lora_rank": 4}, "lora"),
        ({"params": "lora", "lora_targets": "q_proj,nothing"}, "nothing"),
        ({"params": "("}, "params"),
        ({"target_limit": 3}, "target_limit="),
        ({"target": ROWS, "out": "target.npy"}, "target.npy"),
        ({"optimizer_state": "somewhere"}, "optimizer_state"),
        ({"features": "hidden", "transform": "sign"}, "transform"),
        ({"model": object()}, "object"),
        ({"data": CHATS}, "tokenizer"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tmp_path, options, message):
    with pytest.raises(GradattrError, match=message):
        gradattr.collect(**{"model": tiny_model(), "data": ROWS} | options)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder_wherever_a_place_is_named(tmp_path, monkeypatch, llama_folder):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copytree(llama_folder, tmp_path / "home/model")
    (tmp_path / "home/small.yaml").write_text("proj_dim: 8\ntokenizer: ~/model\n")
    gradattr.train(model="~/model", data=CHATS, out="~/run", params="lora", device=torch.device("cpu"))
    options = {"data": CHATS, "config": "~/small.yaml", "transform": "adam"}
    gradattr.collect(adapter="~/run/last", optimizer_state="~/run/last", out="~/a.npy", **options)
    gradattr.collect(checkpoints="~/run", out="~/b.npy", **options)
    np.testing.assert_array_equal(np.load("home/a.npy"), np.load("home/b.npy"))
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    with pytest.raises(GradattrError, match="like="):
        gradattr.collect(data=CHATS[:1], like="~/a.npy", out="home/a.npy", overwrite=True)


def test_live_objects_of_a_neighbouring_kind_are_refused_by_name():
    model = tiny_model()
    for headless in (model.model, AutoModelForSequenceClassification.from_config(model.config)):
        with pytest.raises(GradattrError, match=type(headless).__name__):
            gradattr.collect(headless, ROWS)
    with pytest.raises(GradattrError, match="Tokenizer"):
        gradattr.collect(model, CHATS, tokenizer=tiny_tokenizer().backend_tokenizer)
