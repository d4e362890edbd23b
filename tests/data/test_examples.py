import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradattr import GradattrError
from gradattr.data import (
    EMPTY,
    IGNORED,
    SAMPLE_TARGET,
    SAMPLE_TRAIN,
    RowFlag,
    RowOptions,
    TokenOptions,
    collate,
    open_rows,
    plan_batches,
    tokenize,
)
from tests.data.support import END, examples_of, jsonl, labels_of, read, shared_tokenizer, user, written
from tests.printed import numbers_in
from tests.tiny import tiny_model, tiny_tokenizer, token_rows

ROW = {"prompt": "Why?", "completion": "Because"}
PAIR = {"prompt": "Why?", "chosen": "Because", "rejected": "No"}
MIXED = [*token_rows(20), PAIR, {"messages": [user("unanswered")]}, PAIR | {"chosen": "So"}, ROW]


def test_a_row_that_loses_every_label_keeps_its_place(capsys):
    rows = [ROW, ROW | {"prompt": "x" * 99}, ROW | {"completion": "y" * 99}]
    examples = examples_of(rows, context=40)
    assert examples.flags.tolist() == [0, RowFlag.TRUNCATED | RowFlag.NO_LABELS, RowFlag.TRUNCATED]
    assert examples.tokens.tolist() == [32, 40, 40] and examples.labelled.tolist() == [8, 0, 17]
    assert numbers_in(examples.summary()) == [3, 112, 25, 2, 1, 0]  # rows, tokens, labelled, and each flag
    notes = capsys.readouterr().err
    assert "--max-length" in notes and "<list>, record 2" in notes
    assert [batch.tolist() for batch in plan_batches(examples, np.arange(3), token_budget=99, max_rows=9)] == [[2, 0]]


def test_max_length_stops_at_the_context():
    assert examples_of(["x" * 99], context=16, max_length=64).record()["token_options"]["max_length"] == 16


def test_max_response_length_keeps_the_first_labels_and_runs_no_more():
    assert labels_of(ROW, max_response_length=3) == ["Bec"]
    assert examples_of([ROW], max_response_length=3).lengths == examples_of([ROW]).lengths - 5


def test_eos_keeps_its_label_when_it_is_the_pad_token():
    tokenizer = shared_tokenizer()
    batch = collate(examples_of([ROW, ROW | {"completion": "No"}]), np.arange(2))
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert batch.next_ST[[0, 1], batch.lengths_S - 1].tolist() == [tokenizer.eos_token_id] * 2
    assert (batch.next_ST[1, batch.lengths_S[1] :] == IGNORED).all()


def test_the_embedding_and_not_the_tokenizer_bounds_the_ids():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})

    def batch(rows):
        examples = tokenize(open_rows(rows, RowOptions()), tokenizer, TokenOptions(), vocabulary=259, context=None)
        return collate(examples, np.arange(2))

    assert batch(["a", "longer"]).ids_ST.max() < 259 and len(tokenizer) == 260
    with pytest.raises(GradattrError, match="record 2: .*259"):
        batch(["a", "b[PAD]"])


def test_only_token_ids_do_without_a_tokenizer():
    def examples(rows):
        return tokenize(open_rows(rows, RowOptions()), None, TokenOptions(), vocabulary=9, context=None)

    ids = examples([{"input_ids": [5, 6, 7, 8], "labels": [5, -100, 3, 8]}])
    assert ids.sequences(0)[0].labels.tolist() == [-100, -100, 3, 8] and ids.preview(0) == "5 6 -> 7 8"
    with pytest.raises(GradattrError, match="--tokenizer"):
        examples([ROW])


def test_bad_rows_can_be_kept_as_empty_ones(tmp_path, capsys):
    path = written(tmp_path / "a.jsonl", "{oops\n" + jsonl([ROW, {"prompt": "a"}, {"input_ids": [999]}, ROW]))
    examples = examples_of(path, keep_bad_rows=True)
    assert (examples.flags == RowFlag.BAD_INPUT).tolist() == [True, False, True, True, False]
    assert examples.hashes[1] == examples.hashes[4] and examples.line.tolist() == [1, 2, 3, 4, 5]
    assert "JSON" in examples.marked(0) and "3 bad rows" in capsys.readouterr().err
    assert open_rows(path, RowOptions(keep_bad_rows=True)).fingerprint() == examples.record()["fingerprint"]


def test_chunks_cover_their_documents():
    examples = examples_of(["abcdefghij", "kl"], chunk_length=4)
    assert examples.origin.tolist() == [0, 0, 0, 1]
    assert [examples.marked(row) for row in range(4)] == ["a⟦bcd⟧", "e⟦fgh⟧", f"i⟦j{END}⟧", f"k⟦l{END}⟧"]
    assert examples.preview(1) == "efgh"
    with pytest.raises(GradattrError, match="--chunk-length.* 8"):
        examples_of(["a"], chunk_length=9, context=8)


@pytest.mark.parametrize("flags", [{}, {"max_length": 25}, {"max_response_length": 2}])
def test_a_pair_whose_sides_do_not_differ_is_empty(flags):
    rejected = "Beware" if flags else "Because"
    assert examples_of([PAIR | {"rejected": rejected}], **flags).flags[0] & RowFlag.NO_LABELS


def test_previews_are_short_and_printable():
    examples = examples_of([{"prompt": "a\x1b[2J\n" + "p" * 999, "completion": "r" * 999}, PAIR])
    assert examples.preview(0).startswith("a\\x1b[2J ppp") and "... -> rrr" in examples.preview(0)
    assert len(examples.preview(0)) <= 300 and "\x1b" not in examples.marked(0)
    assert examples.preview(1) == "Why? -> Because [over] No"


@pytest.mark.parametrize("row", [{"text": ""}, {"text": " "}, {"input_ids": []}, {"input_ids": [5]}])
def test_a_row_with_nothing_to_predict_can_still_be_shown(row):
    examples = examples_of([row])
    assert examples.flags[0] == RowFlag.NO_LABELS
    assert "⟦" not in examples.marked(0) and len(examples.preview(0)) <= 1


def test_a_mask_that_token_ids_cannot_follow_is_reported(capsys):
    assert examples_of([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}], loss_on="all").labelled[0] == 1
    assert "--loss-on" in capsys.readouterr().err


def test_hashes_tell_what_the_model_would_tell_apart():
    rows = [ROW, ROW | {"id": 1}, ROW | {"prompt": "Who?"}, PAIR, PAIR | {"chosen": "No", "rejected": "Because"}]
    hashes = [*examples_of(rows).hashes, *examples_of([ROW], loss_on="all").hashes]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 5 and hashes[0].dtype == np.uint64


def test_taken_rows_are_equal_to_their_originals_and_outlive_them():
    rows = np.array([20, 3, 21, 3, 23])
    with examples_of(MIXED) as examples:
        taken = examples.take(rows)
        texts = [(examples.preview(row), examples.marked(row)) for row in rows]
    for name in ("hashes", "tokens", "labelled", "lengths", "flags", "is_pair", "source", "line", "origin"):
        assert getattr(taken, name).tolist() == getattr(examples, name)[rows].tolist()
    assert [(taken.preview(row), taken.marked(row)) for row in range(len(rows))] == texts
    assert taken.record() == examples.record()


def test_the_record_follows_content(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    moved = type(shared_tokenizer()).from_pretrained(tmp_path)
    record, other = examples_of([ROW]).record(), examples_of([ROW | {"id": 1}], moved).record()
    retemplated = examples_of([ROW], tiny_tokenizer(None)).record()
    assert json.loads(json.dumps(record)) == record
    assert record["tokenizer"] == other["tokenizer"] != retemplated["tokenizer"]
    assert record["fingerprint"] == retemplated["fingerprint"] != other["fingerprint"]


@pytest.fixture(scope="module")
def mixed_examples():
    with examples_of(MIXED) as examples:
        yield examples


@given(st.integers(1, 300), st.none() | st.integers(1, 5), st.sets(st.integers(0, len(MIXED) - 1)))
def test_batches_hold_each_row_once_within_the_budget(mixed_examples, budget, max_rows, wanted):
    examples = mixed_examples
    plan = plan_batches(examples, np.array(list(wanted)), token_budget=budget, max_rows=max_rows)
    assert sorted(row for rows in plan for row in rows) == sorted(r for r in wanted if not examples.flags[r] & EMPTY)
    widths = []
    for rows in plan:
        batch = collate(examples, rows)
        assert len(rows) == 1 or (batch.ids_ST.size <= budget and len(rows) <= (max_rows or len(rows)))
        assert batch.ids_ST.shape[1] == examples.lengths[rows[0]]
        widths.append(batch.ids_ST.shape[1])
    assert widths == sorted(widths, reverse=True)


@torch.no_grad()
def test_a_batch_gives_the_losses_that_transformers_gives():
    examples, model = examples_of(MIXED), tiny_model()
    for rows in plan_batches(examples, np.arange(len(examples)), token_budget=200, max_rows=None):
        batch = collate(examples, rows)
        logits = model(torch.from_numpy(batch.ids_ST)).logits.transpose(1, 2)
        summed = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.next_ST), reduction="none").sum(1)
        losses = (summed.numpy() * batch.weights_S).reshape(len(rows), -1).sum(1)
        for row, loss in zip(rows, losses, strict=True):
            sides = [
                (torch.tensor(ids)[None], torch.tensor(labels)[None]) for ids, labels, _ in examples.sequences(row)
            ]
            means = [model(ids, labels=labels).loss.item() for ids, labels in sides]
            sums = [mean * (labels != IGNORED).sum().item() for mean, (_, labels) in zip(means, sides, strict=True)]
            assert loss == pytest.approx(sums[0] - sums[1] if len(sides) == 2 else means[0], abs=1e-4)


def test_memory_grows_by_a_few_numbers_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr("gradattr.data.tokens.tokenization.GROUP_ROWS", 16)
    monkeypatch.setattr("gradattr.data.formats.json_files.MAX_ROW_CHARACTERS", 2048)

    def peak(count):
        rows = open_rows(written(tmp_path / "a.json", json.dumps([{"input_ids": [7] * 100}] * count)), RowOptions())
        tracemalloc.start()
        try:
            tokenize(rows, None, TokenOptions(), vocabulary=9, context=None).close()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(600)  # the first call also imports modules and fills caches
    assert peak(600) - peak(200) < 400 * 100


def test_the_sample_has_even_topics_and_new_targets():
    train, targets = read(SAMPLE_TRAIN), read(SAMPLE_TARGET)
    topics = Counter(row["topic"] for row in train)
    assert list(topics.values()) == [6] * 6
    assert all(row["topic"] in topics and row not in train for row in targets)
    assert not examples_of([SAMPLE_TRAIN, SAMPLE_TARGET]).flags.any()
