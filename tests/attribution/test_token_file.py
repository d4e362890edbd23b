import json

import numpy as np
import pandas
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import gradattr
from gradattr.attribution import token_scores
from gradattr.attribution.scores import open_scores
from gradattr.attribution.token_scores import TokenScoreBuffer, TokenScoreFile
from gradattr.errors import GradattrError
from tests.attribution.token_files import tokenized, write_scores


@pytest.fixture(scope="module")
def tokenizer(llama_folder):
    return AutoTokenizer.from_pretrained(llama_folder)


def random_rows(seed, count=30):
    """Rows of token ids, of which the first, the last and some others have no label."""
    random, rows = np.random.default_rng(seed), []
    for row in range(count):
        ids = random.integers(5, 90, random.integers(3, 12))
        labels = np.where(random.random(len(ids)) < (0.6 if 0 < row < count - 1 and row % 7 else 0), ids, -100)
        rows.append({"input_ids": ids.tolist(), "labels": [-100, *labels[1:].tolist()], "email": "private@example.com"})
    return rows


def labelled_places(rows):
    return [(row, at) for row, cells in enumerate(rows) for at, label in enumerate(cells["labels"]) if label != -100]


@pytest.fixture
def written(tmp_path, tokenizer):
    rows, data = random_rows(0), tmp_path / "train.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = np.random.default_rng(0).normal(size=len(labelled_places(rows))).astype(np.float32)
    with tokenized(data, tokenizer) as examples:
        yield write_scores(tmp_path / "tokens.parquet", examples, values, tokenizer), rows, values, examples


@pytest.mark.parametrize("group", [1, 7, 40, 10**6])
def test_the_file_has_a_line_for_each_labelled_token_and_rebuilds_every_row(tmp_path, tokenizer, monkeypatch, group):
    monkeypatch.setattr(token_scores, "TOKENS_PER_GROUP", group)
    rows = random_rows(group)
    places = labelled_places(rows)
    values = np.random.default_rng(1).normal(size=len(places)).astype(np.float32)
    with tokenized(rows, tokenizer) as examples:
        path = write_scores(tmp_path / "tokens.parquet", examples, values, tokenizer)
    frame = pandas.read_parquet(path)
    assert list(zip(frame["row"], frame["position"], strict=True)) == places
    assert np.array_equal(frame["score"], values)
    assert (pyarrow.parquet.read_metadata(path).num_row_groups > 1) == (group < 100)
    file, numbers = TokenScoreFile(path), np.array([5, 0, len(values) - 1, 5])
    assert np.array_equal(file.take(numbers).score, values[numbers])
    assert np.array_equal(file.read([9, 0, 2]).score, values[frame["row"].isin([2, 9])])
    assert not len(file.take(numbers[:0]).text) and not len(file.read([]).text)
    rebuilt = [(side.ids.tolist(), side.labels.tolist()) for [side] in file.rows()]
    assert rebuilt == [(row["input_ids"], row["labels"]) for row in rows]

    scores = open_scores(path)
    assert np.allclose(scores, np.bincount(frame["row"], values, len(rows)), atol=1e-6)
    assert scores.usable.tolist() == [max(row["labels"]) >= 0 for row in rows]
    assert scores.tokens().to_dict("list") == frame[["row", "position", "text", "score"]].to_dict("list")
    assert "private@" not in str(pyarrow.parquet.read_table(path).to_pylist())
    assert "private@" not in str(pyarrow.parquet.read_schema(path).metadata)


def test_batches_may_come_in_any_order_and_repeats_add_up(written):
    _, rows, values, examples = written
    buffer, token_rows = TokenScoreBuffer(examples), np.array(labelled_places(rows))[:, 0]
    for batch in np.array_split(np.random.default_rng(0).permutation(len(rows)), 4):
        buffer.add_rows(batch, np.concatenate([values[token_rows == row] for row in batch]))
    buffer.add(np.array([3, -1, 3]), np.array([1, 50, 2], np.float32))
    assert np.allclose(buffer.values, values + 3 * (np.arange(len(values)) == 3))


def test_a_pair_has_two_sides_and_texts_join_to_the_reply(tmp_path, tokenizer):
    pair = {"prompt": "Say it. ", "chosen": "señor 猫 sat", "rejected": "no, you idiot"}
    with tokenized([pair], tokenizer) as examples:
        path = write_scores(tmp_path / "tokens.parquet", examples, np.ones(examples.labelled.sum()), tokenizer)
    frame = open_scores(path).tokens()
    for side, reply in enumerate([pair["chosen"], pair["rejected"]]):
        assert reply in "".join(frame["text"][frame["side"] == side])


def test_it_opens_as_row_scores(written, tmp_path):
    path, rows, values, _ = written
    sums = np.bincount(np.array(labelled_places(rows))[:, 0], values)
    assert gradattr.select(path, count=3).rows.tolist() == np.argsort(-sums)[:3].tolist()
    gradattr.report(path, out=tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size
    with pytest.raises(GradattrError, match="token_scores"):
        open_scores(sums).tokens()


def test_only_an_unedited_file_is_replaced(written, tokenizer):
    path, _, values, examples = written
    scores = open_scores(path)
    write_scores(path, examples, -values, tokenizer)
    with pytest.raises(GradattrError, match=r"tokens\.parquet"):
        scores.tokens()
    frame = pandas.read_parquet(path)
    frame.assign(score=2 * frame["score"]).to_parquet(path)
    assert np.allclose(np.asarray(open_scores(path)).ravel(), -2 * np.asarray(scores), atol=1e-5)
    with pytest.raises(GradattrError, match="--overwrite"):
        write_scores(path, examples, values, tokenizer)
    write_scores(path, examples, values, tokenizer, overwrite=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda frame: frame.sort_values("score"),
        lambda frame: frame[frame["score"] > 0],
        lambda frame: frame[:0],
        lambda frame: frame.drop(columns="row_data"),
        lambda frame: frame.assign(score=np.nan),
        None,
    ],
)
def test_a_damaged_file_is_refused(written, damage):
    path = written[0]
    if damage:
        damage(pandas.read_parquet(path)).to_parquet(path)
    else:
        path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(GradattrError, match=r"tokens\.parquet"):
        open_scores(path)


def test_texts_stay_whole_when_many_tokens_end_inside_a_character():
    text = "日本語の文字列"
    [(symbols, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    pieces = [symbols[0], *(symbols[start : start + 3] for start in range(1, len(symbols), 3))]
    backend = Tokenizer(models.WordLevel({piece: number for number, piece in enumerate([*pieces, "a"])}, "a"))
    backend.decoder = decoders.ByteLevel()
    texts = token_scores.TokenTexts(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert "".join(texts(np.arange(len(pieces)))) == text
