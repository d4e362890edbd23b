"""Rows are found in a run's sequences however they were formatted, cut or packed. Each token's true row is known."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from gradattr import GradattrError
from gradattr.data import RowOptions, TokenOptions, open_rows, tokenize
from gradattr.training.matching.rows import match_rows
from gradattr.training.record.steps import RecordedBatch, RecordedStep
from tests.tiny import CHATML, tiny_tokenizer

INSTRUCTION = "Read the following text with great care, and then answer the question that comes after it."


def make_rows(count, seed):
    """Short and long rows, some with a shared instruction, a one-word reply or characters of several bytes."""
    draw = random.Random(seed)

    def words(most):
        return " ".join(
            "".join(draw.choices("abcdefghé猫", k=draw.randint(3, 8))) for _ in range(draw.randint(1, most))
        )

    return [
        {
            "prompt": draw.choice(["", INSTRUCTION + "\n"]) + words(draw.choice([2, 12])),
            "completion": draw.choice(["yes", "no", words(3), words(60)]),
        }
        for _ in range(count)
    ]


def subword_tokenizer():
    """As SentencePiece does, it marks the space before each word, also the first."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    texts = [CHATML, "### Question: Answer:", *(text for row in make_rows(50, 99) for text in row.values())]
    trainer = trainers.BpeTrainer(vocab_size=250, special_tokens=["<unk>", "<|im_start|>", "<|im_end|>"])
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML)


def chat(row):
    return f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n{row['completion']}<|im_end|>\n"


FORMATS = {
    "chat": chat,
    "joined": lambda row: f"{row['prompt']}{row['completion']}<|im_end|>",
    "custom": lambda row: f"### Question: {row['prompt']}\n### Answer: {row['completion']}<|im_end|>",
}


def arranged(sequences, packing, length):
    """Each sequence is [tokens, 2]: the id, and the row that it is from."""
    if packing == "wrapped":
        sequences = [np.concatenate(sequences)]
    if packing in ("wrapped", "split"):
        return [tokens[at : at + length] for tokens in sequences for at in range(0, len(tokens), length)]
    return [
        tokens[{"start": slice(length), "end": slice(-length, None)}.get(packing, slice(None))] for tokens in sequences
    ]


def matched(rows, sequences, tokenizer, epochs=1):
    """The matches, and for each epoch the row that each token was given."""
    batches = [RecordedBatch(0, {"input_ids": ids[None], "labels": ids[None]}, 1.0) for ids in sequences]
    steps = [RecordedStep(number + 1, batches, (1.0,)) for number in range(epochs)]
    record, opened = SimpleNamespace(version=2, steps=lambda last: iter(steps)), open_rows(rows, RowOptions())
    with tokenize(opened, tokenizer, TokenOptions(), vocabulary=1000, context=None) as examples:
        matches = match_rows(record, epochs, opened, examples, tokenizer)
    owners = []
    for step, parts in matches.steps():
        found = [np.full(len(ids), -1) for ids in sequences]
        for example, of_example in zip(step.examples, parts, strict=True):
            for part in of_example:
                found[example.sequences[0].place[0]][part.start : part.stop] = part.row
        owners.append(np.concatenate(found))
    return matches, owners


def run_of(rows, tokenizer, text_of, packing=None, length=0, seed=0):
    ids = tokenizer(list(map(text_of, rows)))["input_ids"]
    tagged = [np.stack([tokens, np.full(len(tokens), row)], 1) for row, tokens in enumerate(ids)]
    random.Random(seed).shuffle(tagged)
    sequences = arranged(tagged, packing, length)
    return [tokens[:, 0] for tokens in sequences], np.concatenate(sequences)[:, 1]


@pytest.mark.parametrize("packing", [None, "start", "end", "split", "wrapped"])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("make_tokenizer", "length"), [(tiny_tokenizer, 250), (subword_tokenizer, 110)])
def test_each_token_goes_to_its_row(make_tokenizer, length, name, packing):
    rows, tokenizer = make_rows(120, seed=0), make_tokenizer()
    sequences, truth = run_of(rows, tokenizer, FORMATS[name], packing, length)
    matches, (found,) = matched(rows, sequences, tokenizer)
    assert matches.seen.all()
    if packing in ("split", "wrapped"):
        # A scrap that holds only the template, the shared instruction or a common reply fits several rows equally.
        assert (found == truth).mean() > 0.98
    else:
        np.testing.assert_array_equal(found, truth)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_and_sequences_that_only_one_side_has(name):
    rows, tokenizer = make_rows(60, seed=1), tiny_tokenizer()
    sequences, truth = run_of(rows[10:], tokenizer, FORMATS[name])
    matches, (found,) = matched(rows[:50], sequences, tokenizer)
    matches.check_same_data("run")
    assert matches.seen.tolist() == [False] * 10 + [True] * 40 and matches.count == 60
    np.testing.assert_array_equal(found[truth < 40], truth[truth < 40] + 10)
    assert (found[truth >= 40] >= 50).all()


@pytest.mark.parametrize("packing", [None, "start", "wrapped"])
def test_other_data_with_the_same_instruction_and_replies_is_refused(packing):
    tokenizer = tiny_tokenizer()
    sequences, _ = run_of(make_rows(60, seed=1), tokenizer, FORMATS["custom"], packing, 200)
    matches, _ = matched(make_rows(60, seed=2), sequences, tokenizer)
    assert not matches.seen.any()
    with pytest.raises(GradattrError, match="--data|data="):
        matches.check_same_data("run")


def test_replies_that_the_template_also_holds_and_texts_in_another_order():
    rows, tokenizer = [{"prompt": "Pick one.", "completion": letter} for letter in "ABQ"], tiny_tokenizer()
    for text_of in (FORMATS["custom"], lambda row: f"{row['completion']} follows from: {row['prompt']}"):
        sequences, truth = run_of(rows, tokenizer, text_of)
        np.testing.assert_array_equal(matched(rows, sequences, tokenizer)[1][0], truth)


def test_copies_take_turns():
    rows, tokenizer = make_rows(3, seed=3) * 2, tiny_tokenizer()
    sequences, truth = run_of(rows, tokenizer, FORMATS["custom"])
    for found in matched(rows, sequences, tokenizer, epochs=2)[1]:
        np.testing.assert_array_equal(found % 3, truth % 3)
        np.testing.assert_array_equal(np.bincount(found), np.bincount(truth))
