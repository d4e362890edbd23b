"""Data sets, their folders and DataLoaders."""

import datasets
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

from gradattr import GradattrError
from tests.data.support import END, assistant, examples_of, jsonl, labels_of, read, user, written
from tests.tiny import tiny_tokenizer, token_rows

TRAIN, TEST = [{"text": "one", "id": 1}, {"text": "two", "id": 2}], [{"text": "three", "id": 3}]
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: data/a.jsonl}, {split: test, path: data/b.jsonl}]
- config_name: other
  data_files: [{split: validation, path: data/b.jsonl}]
---
"""


def test_a_data_set_repository(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = written(tmp_path / "repository/README.md", CARD).parent
    written(folder / "data/a.jsonl", jsonl(TRAIN))
    written(folder / "data/b.jsonl", jsonl(TEST))
    assert read(folder, subset="main") == TRAIN
    assert read(folder, subset="main", split="test") == read(folder, subset="other") == TEST
    with pytest.raises(GradattrError, match="dev.*--split"):
        read(folder, subset="main", split="dev")
    with pytest.raises(GradattrError, match="main.*other.*--subset"):
        read(folder)
    with pytest.raises(GradattrError, match="hub"):
        read("nobody/nothing")


def test_saved_and_live_data_sets(tmp_path):
    both = datasets.DatasetDict(train=datasets.Dataset.from_list(TRAIN), test=datasets.Dataset.from_list(TEST))
    both.save_to_disk(tmp_path)
    for source in (tmp_path, tmp_path / "train", both, both["train"], both["train"].to_pandas()):
        assert read(source) == TRAIN
    assert read(both["train"].to_iterable_dataset()) == read(both["train"].with_format("torch")) == TRAIN
    assert read(tmp_path, split="test") == read(both, split="test") == TEST
    with pytest.raises(GradattrError, match="dev.*--split.*train, test"):
        read(tmp_path, split="dev")
    for source in (tmp_path / "train", TRAIN, written(tmp_path / "a.jsonl", jsonl(TRAIN))):
        with pytest.raises(GradattrError, match="--split"):
            read(source, split="test")


def test_the_nulls_that_arrow_adds_change_nothing():
    rows = [
        {"messages": [user("a"), assistant("b", weight=1)], "text": None},
        {"messages": None, "text": "c"},
    ]
    table = datasets.Dataset.from_list(rows)
    assert examples_of(table).hashes.tolist() == examples_of(rows).hashes.tolist()
    assert labels_of(table[0]) == ["b" + END]


def test_strings_are_documents():
    assert read(["one two", "three"]) == [{"text": "one two"}, {"text": "three"}]


@pytest.mark.parametrize(("source", "message"), [(iter(TRAIN), "iterator"), (TRAIN[0], "<dict>"), (7, "<int>")])
def test_other_objects_are_refused(source, message):
    with pytest.raises(GradattrError, match=message):
        read(source)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_loader_gives_the_rows_that_went_into_it(side):
    rows, tokenizer = token_rows(7), tiny_tokenizer()
    tokenizer.padding_side = side
    loader = DataLoader(rows, batch_size=3, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    assert examples_of(loader).hashes.tolist() == examples_of(rows).hashes.tolist()


def test_a_loader_of_ids_alone_has_a_loss_everywhere():
    loader = DataLoader([{"input_ids": torch.tensor([5, 6, 7])}] * 3, batch_size=2)
    assert examples_of(loader).labelled.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shuffle": True}, "shuffles"),
        ({"sampler": [2, 1, 0]}, "shuffles"),
        ({"sampler": [0, 1]}, "leaves out"),
        ({"batch_size": 2, "drop_last": True}, "drops"),
        ({"batch_sampler": BatchSampler(SequentialSampler(range(3)), 2, drop_last=True)}, "leaves out"),
        ({"batch_size": 3, "collate_fn": DataCollatorWithFlattening()}, "pack"),
        ({"collate_fn": list}, "DataLoader.*input_ids"),
    ],
)
def test_a_loader_that_loses_the_order_of_rows_is_refused(settings, message):
    with pytest.raises(GradattrError, match=message):
        examples_of(DataLoader(token_rows(3), **settings))
