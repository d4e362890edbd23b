"""Masked data trains on the same batches in the real trainers, and a replay checks exactly that training."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.attribution.recorded_tokens import RecordedTokens
from gradattr.cli import main
from gradattr.config.data import RowOptions
from gradattr.data import open_rows
from gradattr.training.matching.rows import match_rows
from gradattr.training.record.training_run import open_run
from tests.attribution.token_files import tokenized, write_scores
from tests.evaluation.recorded import PAIRS, ROWS, TARGETS, TEXTS, load, train, train_with_trl
from tests.evaluation.test_check_a_fix import in_tmp_path, mean_loss  # noqa: F401
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
UNLABELLED = {"input_ids": [7, 8, 9], "labels": [-100] * 3}


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def score_file(data, run=None, **options):
    """Write random token scores, which are highest throughout row 2. With a run, they are for its tokens."""
    with ExitStack() as stack:
        examples = stack.enter_context(tokenized(data, TOKENIZER, **options))
        if run:
            run = open_run(run)
            matches = match_rows(run.record, run.step, open_rows(data, RowOptions()), examples, TOKENIZER)
            examples = stack.enter_context(RecordedTokens(matches, examples, TOKENIZER)).rows
        rows = np.repeat(np.arange(len(examples)), examples.labelled)
        values = np.random.default_rng(0).random(len(rows)) + (rows == 2)
        return pandas.read_parquet(write_scores(Path("tokens.parquet"), examples, values, TOKENIZER))


def batches(folder):
    run = open_run(folder)
    return [batch.inputs["input_ids"].tolist() for step in run.record.steps(run.step) for batch in step.batches]


def removal(data, scores, **options):
    return gradattr.evaluate("removal", follow="run", data=data, scores=scores, target=TARGETS, out="check", **options)


@pytest.mark.parametrize(
    ("trainer", "rows", "settings"),
    [
        ("Trainer", [*ROWS, UNLABELLED], {}),
        ("SFT", TEXTS, {}),
        ("SFT", [*ROWS, UNLABELLED], {"max_length": 12}),
        ("SFT", ROWS, {"packing": True, "packing_strategy": "bfd", "max_length": 32}),
        ("SFT", ROWS, {"packing": True, "packing_strategy": "wrapped", "max_length": 16}),
    ],
    ids=["Trainer", "TRL", "truncated", "packed", "split by packing"],
)
def test_training_on_masked_data_has_the_same_batches_and_equals_the_replay(llama_folder, trainer, rows, settings):
    def fit(out, data):
        if trainer == "Trainer":
            return train(load(llama_folder), out, data)
        pytest.importorskip("trl")
        return train_with_trl(trainer, load(llama_folder), out, data, **settings)

    before = mean_loss(fit("run", rows), TARGETS)
    frame = score_file(write_rows("train.jsonl", rows), "run")
    count = int((frame["row"] == 2).sum()) + 9
    main(["select", "tokens.parquet", "--count", str(count), "--drop", "--out", "masked.jsonl"])
    masked = read_rows("masked.jsonl")
    assert len(masked) == len(rows) and set(masked[2]["labels"][1:]) == {-100}
    after = mean_loss(fit("masked", masked), TARGETS)
    assert batches("masked") == batches("run")
    assert abs(after - before) > 1e-3

    result = removal("train.jsonl", "tokens.parquet,masked.jsonl", count=count)
    # Where rows are packed without boundaries, the label that keeps row 2 in the data does have a loss.
    tolerance = 0.02 if "wrapped" in settings.values() else 1e-4
    assert result.estimates["tokens.parquet"].value == pytest.approx(after, abs=tolerance)
    assert result.estimates["masked.jsonl"].value == pytest.approx(after, abs=tolerance)
    assert re.search(rf"\b{count} tokens in \d+ rows? for random", str(result))


def test_every_appearance_of_a_token_has_its_number_however_the_row_was_packed(llama_folder):
    """Each epoch packs the rows in another order, and cuts them in other places."""
    random = np.random.default_rng(0)
    rows = [{"input_ids": [*ids.tolist(), 2]} for ids in random.permutation(np.arange(10, 250)).reshape(6, 40)]
    stream = [token for _ in range(2) for at in random.permutation(6) for token in rows[at]["input_ids"]]
    blocks = [stream[start : start + 70] for start in range(0, len(stream), 70)]
    train(load(llama_folder), "run", [{"input_ids": ids, "labels": ids} for ids in blocks], num_train_epochs=1)
    run = open_run("run")
    with tokenized(rows, TOKENIZER) as examples:
        matches = match_rows(run.record, run.step, open_rows(rows, RowOptions()), examples, TOKENIZER)
        with RecordedTokens(matches, examples, TOKENIZER) as recorded:
            whole = [recorded.rows.sequences(row)[0] for row in range(len(recorded.rows))]
            assert [sequence.ids.tolist() for sequence in whole[:6]] == [row["input_ids"] for row in rows]
            labels = np.concatenate([sequence.labels[sequence.labels != -100] for sequence in whole])
            for step, parts_by_example in matches.steps():
                for example, parts in zip(step.examples, parts_by_example, strict=True):
                    [numbers] = recorded.numbers(example, parts)
                    assert numbers[0] == -1
                    assert np.array_equal(labels[numbers[1:]], example.sequences[0].ids[1:])


@pytest.mark.parametrize("out", ["masked.jsonl", "masked.parquet", "masked.jsonl.gz"])
def test_select_masks_the_chosen_tokens_and_changes_nothing_else(out):
    rows = [row | {"vendor": "a", "w": at} for at, row in enumerate([UNLABELLED, *ROWS], 1)]
    frame = score_file(write_rows("train.jsonl", rows), weight_column="w")
    lowest = frame.nsmallest(7, "score")
    for amount in ({"count": 7}, {"threshold": float(str(lowest["score"].to_numpy()[-1]))}, {"ranks": "1-7"}):
        selection = gradattr.select("tokens.parquet", "train.jsonl", drop=True, bottom=True, out=out, **amount)
        assert selection.records == lowest[["row", "position", "text", "score"]].to_dict("records")
    expected = [{"input_ids": row["input_ids"], "labels": [-100, *row["labels"][1:]], "w": row["w"]} for row in rows]
    for row, position in zip(lowest["row"], lowest["position"], strict=True):
        expected[row]["labels"][position] = -100
    assert [row.values for row in open_rows(out, RowOptions())] == expected
    assert len(gradattr.select("tokens.parquet", drop=True, threshold=5)) == 0
    drawn = gradattr.select("tokens.parquet", drop=True, random=True, count=20)
    assert len({(record["row"], record["position"]) for record in drawn.records}) == 20 and min(drawn.scores) < 0.5


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"out": "train.jsonl", "overwrite": True}, "train.jsonl"),
        ({"out": "tokens.parquet", "overwrite": True}, "tokens.parquet"),
        ({"out": "masked.csv"}, "out"),
        ({"mix_by": "vendor"}, "mix.by"),
        ({"data": ROWS[::-1]}, "data"),
    ],
    ids=str,
)
def test_select_refuses(options, named):
    score_file(write_rows("train.jsonl", ROWS))
    with pytest.raises(GradattrError, match=named):
        gradattr.select("tokens.parquet", drop=True, count=3, **options)
    assert read_rows("train.jsonl") == ROWS


def test_tokens_of_pairs_can_be_replayed_but_not_written(llama_folder):
    pytest.importorskip("trl")
    train_with_trl("DPO", load(llama_folder), "run", PAIRS)
    frame = score_file(PAIRS, "run")
    with pytest.raises(GradattrError, match=r"scores\.npy"):
        gradattr.select("tokens.parquet", drop=True, count=3, out="masked.jsonl")
    by_token = removal(PAIRS, "tokens.parquet", count=int((frame["row"] == 2).sum()))
    by_row = removal(PAIRS, {"row": np.arange(len(PAIRS)) == 2}, count=1)
    assert by_token.estimates["tokens.parquet"].value == pytest.approx(by_row.estimates["row"].value, abs=1e-6)
    assert by_token.estimates["random"].value != by_token.estimates["all rows"].value


def test_removal_checks_masked_data_against_the_run(llama_folder):
    gradattr.train(model=llama_folder, data=ROWS, params="lora", lr=0.01, batch_size=4, out="run")
    edited = [ROWS[0] | {"labels": [-100] * len(ROWS[0]["labels"])}, *ROWS[1:]]
    result = removal(ROWS, write_rows("masked.jsonl", edited))
    by_row = removal(ROWS, {"row": -np.arange(len(ROWS))}, count=1)
    assert result.estimates["masked.jsonl"].value == pytest.approx(by_row.estimates["row"].value, abs=1e-6)
    for rows in (ROWS, edited[:-1], edited[::-1], TEXTS):
        with pytest.raises(GradattrError, match=r"bad\.jsonl"):
            removal(ROWS, write_rows("bad.jsonl", rows))
    with pytest.raises(GradattrError, match="count"):
        removal(ROWS, "masked.jsonl", count=3)
    with pytest.raises(GradattrError, match="count"):
        removal(ROWS, {"row": np.arange(len(ROWS))})
    with pytest.raises(GradattrError, match="follow"):
        gradattr.evaluate("removal", model=llama_folder, data=ROWS, scores="masked.jsonl", target=TARGETS, out="other")
