"""A long row is tokenized only as far as --max-length needs, and gives the first tokens of the whole."""

import random
from functools import cache

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from gradattr import GradattrError
from gradattr.data import SAMPLE_TRAIN, RowFlag
from tests.data.styles import CHATML_TAGGED, styled_tokenizer
from tests.data.support import assistant, examples_of, user

WORDS = ["the", " rice", " pan", "s", " ", "  ", "\n", "\n\n", "1", "234", "é", "日本", "'s", ".", "<|im_end|>"]


def prose(seed, words=7000):
    return "".join(random.Random(seed).choices(WORDS, k=words))


@cache
def tokenizer_of(kind):
    if kind == "bytes":
        return styled_tokenizer(CHATML_TAGGED)
    if kind == "unigram":  # where the odd letter of a run goes depends on its length
        pieces = [("<unk>", 0), ("aa", -1), ("aaa", -1.4), ("a", -3), *((c, -4) for c in sorted(set("▁" + prose(0))))]
        core = Tokenizer(models.Unigram(list(dict(pieces).items()), 0))
        core.pre_tokenizer = pre_tokenizers.Metaspace()
    else:  # merges across words, and groups digits from the right
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*(?!\d))"), "isolated")
        trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>"], show_progress=False)
        core.train_from_iterator([*SAMPLE_TRAIN.read_text().splitlines()[:4], prose(0, 400), "777 77 7" * 50], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")


@pytest.mark.parametrize("kind", ["bytes", "unigram", "across"])
def test_text_gives_the_first_tokens_of_the_whole(kind):
    tokenizer = tokenizer_of(kind)
    runs = [
        letter * length + " " for letter, length in (("a", 9000), ("a", 9001), ("7", 7001), ("7", 7002), (" ", 9000))
    ]
    texts = [start + prose(seed) for seed, start in enumerate(["", *runs])]
    wanted = tokenizer(texts, add_special_tokens=True)["input_ids"]
    for longest in (33, 100):
        examples = examples_of(texts, tokenizer, max_length=longest)
        assert [examples.sequences(row)[0].ids.tolist() for row in range(len(texts))] == [
            ids[:longest] for ids in wanted
        ]
        assert (examples.flags == RowFlag.TRUNCATED).all()


@pytest.mark.parametrize(
    "flags",
    [{}, {"loss_on": "last"}, {"loss_on": "completion"}, {"loss_on": "generation"}, {"chat_format": "plain"}],
    ids=str,
)
def test_chats_give_the_first_labels_of_the_whole(flags):
    short = [user("How long?"), assistant("the rice takes ten")]
    rows = [
        {"prompt": "Why?", "completion": prose(1)},
        {"prompt": prose(2), "completion": "So."},
        {"messages": short + [user(prose(3, 800)), assistant(prose(4, 800))] * 5},
        {"prompt": "Why?", "chosen": prose(5), "rejected": "No."},
    ]
    cut, whole = (examples_of(rows, tokenizer_of("bytes"), context=context, **flags) for context in (64, None))
    for row in range(len(rows)):
        for kept, full in zip(cut.sequences(row), whole.sequences(row), strict=True):
            assert np.array_equal(kept.ids, full.ids[:64]) and np.array_equal(kept.labels, full.labels[:64])


def test_the_tokenizer_sees_no_more_of_a_longer_row():
    class Counting(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            seen.append(len(text) if isinstance(text, str) else sum(map(len, text)))
            return super().__call__(text, **options)

    tokenizer = Counting(tokenizer_object=tokenizer_of("bytes").backend_tokenizer, chat_template=CHATML_TAGGED)
    totals = []
    for size in (10_000, 100_000):
        seen, text = [], "the pan " * size
        rows = [text, "a" * len(text), {"prompt": text, "completion": text}]
        examples_of(rows, tokenizer, max_length=32, loss_on="completion")
        totals.append(sum(seen))
    assert totals[0] == totals[1] < 100_000


def test_a_row_that_cannot_be_cut_safely_is_refused():
    with pytest.raises(GradattrError, match="500,000"):
        examples_of(["7" * 600_000], max_length=32)
