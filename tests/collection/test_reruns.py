"""A finished command that is run again does not tokenize, unless anything could have changed its tokens."""

from dataclasses import asdict
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import normalizers

import gradattr
from gradattr import GradattrError
from tests.collection.watch import watch_tokenizing
from tests.data.support import assistant, jsonl, user, written
from tests.store.making import flip_byte, shards_of, snapshot
from tests.tiny import CHATML, tiny_model, tiny_tokenizer

ROWS = [{"prompt": f"Say {word}.", "completion": f"{word} ßq"} for word in ("a", "bee", "sea", "d")]


@pytest.fixture(autouse=True)
def passes(tmp_path, monkeypatch):
    """The name of each set that is tokenized."""
    monkeypatch.chdir(tmp_path)
    written(Path("a.jsonl"), jsonl(ROWS))
    return watch_tokenizing(monkeypatch)


def collect(data="a.jsonl", model=None, **options):
    options = {"out": "s", "proj_dim": 16, "shard_rows": 2, "tokenizer": tiny_tokenizer()} | options
    return gradattr.collect(model or tiny_model(), data, **options)


@pytest.mark.parametrize("options", [{"out": "s"}, {"out": "s.npy"}, {"out": "s", "bytes_per_row": 4}])
def test_neither_set_is_tokenized_again(tmp_path, llama_folder, passes, capsys, options):
    written(Path("t.jsonl"), jsonl(ROWS[:1]))
    first = gradattr.collect(llama_folder, "a.jsonl", target="t.jsonl", **options)
    before, _ = snapshot(tmp_path), capsys.readouterr()
    again = gradattr.collect(llama_folder, "a.jsonl", target="t.jsonl", **options)
    assert passes == ["a.jsonl", "t.jsonl"] and capsys.readouterr().err.count("is already complete") == 2
    assert snapshot(tmp_path) == before and all(map(np.array_equal, first, again))


def test_only_the_set_that_grew_is_tokenized_and_only_once(passes):
    for count in (2, 2, 3, 3):
        _, targets = collect(target=written(Path("t.jsonl"), jsonl(ROWS[:count])))
        assert len(targets) == count
    assert passes == ["a.jsonl", "t.jsonl", "t.jsonl"]


def test_weights_and_settings_are_still_checked(passes):
    collect()
    for options, cause in [({"model": tiny_model(seed=1)}, "weights"), ({"seed": 1}, "seed: ")]:
        with pytest.raises(GradattrError, match=cause):
            collect(**options)
    assert len(passes) == 1


def test_damage_is_still_found_and_mended(passes):
    whole = collect()
    expected, previews = np.asarray(whole), whole.facts().preview
    shard = shards_of("s")[0]
    flip_byte(shard, shard.read_bytes().index(load_file(shard)["values.16"].tobytes()))
    mended = collect()
    assert np.allclose(mended, expected, atol=1e-3) and mended.facts().preview == previews and len(passes) == 2
    collect()
    assert len(passes) == 2


def test_a_changed_array_is_refused_since_the_user_may_have_edited_it():
    stored = np.asarray(collect(out="s.npy")).tobytes()
    flip_byte(Path("s.npy"), Path("s.npy").read_bytes().index(stored))
    with pytest.raises(GradattrError, match="s.npy"):
        collect(out="s.npy")


def test_data_that_changes_between_the_check_and_the_repair_is_refused(monkeypatch):
    collect()
    shard = shards_of("s")[0]
    flip_byte(shard, shard.read_bytes().index(load_file(shard)["values.16"].tobytes()))
    model = tiny_model()
    model.register_forward_pre_hook(lambda *_: written(Path("a.jsonl"), jsonl(ROWS[::-1])) and None)
    with pytest.raises(GradattrError, match="changed"):
        collect(model=model)


def with_normalizer():
    """Its vocabulary is the same, and so is what it makes of the fingerprint's probe."""
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("ßq", "x")
    return {"tokenizer": tokenizer}


def splitting_special_tokens():
    tokenizer = tiny_tokenizer()
    tokenizer.split_special_tokens = True
    return {"tokenizer": tokenizer}


def with_replaced_method():
    tokenizer = tiny_tokenizer()
    tokenizer.get_chat_template = lambda *_: "x" + CHATML
    return {"tokenizer": tokenizer}


def with_short_context():
    return {"model": tiny_model(max_position_embeddings=30)}


CHANGES = {
    "a row": lambda: {"data": [*ROWS[:3], ROWS[3] | {"completion": "e ßq"}]},
    "the order of rows": lambda: {"data": ROWS[::-1]},
    "a row option": lambda: {"prompt_column": "completion", "response_column": "prompt"},
    "a limit": lambda: {"limit": 3},
    "a token option": lambda: {"loss_on": "all"},
    "a normalizer": with_normalizer,
    "a switch of the tokenizer": splitting_special_tokens,
    "a method of the tokenizer": with_replaced_method,
    "the context": with_short_context,
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_the_tokens_is_refused(passes, change):
    collect()
    with pytest.raises(GradattrError, match="overwrite"):
        collect(**CHANGES[change]())
    assert len(passes) == 2


def test_an_edited_template_file_is_refused():
    collect(chat_format=str(written(Path("t.jinja"), CHATML)))
    with pytest.raises(GradattrError, match="chat_format: "):
        collect(chat_format=str(written(Path("t.jinja"), "x" + CHATML)))


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [user("a"), assistant("", tool_calls=[call])]}


@pytest.mark.parametrize(
    "first, second",
    [
        (calling({"x": 1, "y": 2}), calling({"y": 2, "x": 1})),
        ({"prompt": "a", "completion": PurePosixPath("b")}, {"prompt": "a", "completion": PurePosixPath("c")}),
    ],
)
def test_rows_that_share_a_fingerprint_but_not_their_tokens_are_refused(first, second):
    collect([first])
    with pytest.raises(GradattrError, match="row 0"):
        collect([second])


def test_a_store_that_does_not_say_what_its_tokens_came_from_is_tokenized(monkeypatch, passes, capsys):
    with monkeypatch.context() as patch:
        write_headers_without_inputs(patch)
        assert "inputs" not in collect().header.data
    collect()
    assert len(passes) == 2 and "s is already complete" in capsys.readouterr().err


def write_headers_without_inputs(monkeypatch):
    """As earlier releases did."""

    def without_inputs(header):
        content = asdict(header)
        del content["data"]["inputs"]
        return content

    monkeypatch.setattr("gradattr.store.shard_folder.header_to_json", without_inputs)
