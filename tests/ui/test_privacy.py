"""What is made to be shared holds the text that was trained on, and columns that the user names, and nothing else."""

import json

import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from tests.attribution.support import write_rows
from tests.ui.cases import content_of, store_of_rows

SECRET = "someone@private.example"
ASKED, SAID = "what was asked", "what was said"
TURNS = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]
TAGGED = [turn | {"author": SECRET, "metadata": {"email": SECRET}} for turn in TURNS]
CALL = {"id": SECRET, "type": "function", "function": {"name": "f", "arguments": {"q": SAID}}, "trace": SECRET}
ROWS = {
    "a column": {"prompt": ASKED, "completion": SAID, "email": SECRET},
    "a column with a usual name": {"messages": TURNS, "text": SECRET},
    "an object called source": {"messages": TURNS, "source": {"name": "web", "email": SECRET}},
    "keys of a message": {"messages": TAGGED},
    "messages as JSON text": {"messages": json.dumps(TAGGED)},
    "keys of a part": {
        "messages": [TURNS[0], {"role": "assistant", "content": [{"type": "text", "text": SAID, "by": SECRET}]}]
    },
    "keys of a tool call": {"messages": [TURNS[0], {"role": "assistant", "tool_calls": [CALL]}]},
    "a pair": {"chosen": TAGGED, "rejected": [TAGGED[0], TAGGED[1] | {"content": "no"}], "rater": SECRET},
    "a request": {
        "input": {"messages": TURNS[:1], "user": SECRET},
        "preferred_output": TURNS[1:],
        "non_preferred_output": [{"role": "assistant", "content": "no"}],
    },
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_nothing_shared_holds_what_training_did_not_read(row, tmp_path):
    # `text` is trained on in the last row only.
    data = write_rows(tmp_path / "rows.jsonl", [row] * 4 + [{"text": "a document", "source": "books"}])
    by_words = gradattr.score(data, data, metric="bm25", out=tmp_path / "table.csv")
    pages = [
        gradattr.report(by_words, out=tmp_path / "words.html"),
        gradattr.report(np.eye(5), np.eye(5), data=data, target_data=data, out=tmp_path / "bare.html"),
        tmp_path / "table.csv",
    ]
    for text in (*(page.read_text("utf-8") for page in pages), by_words._repr_html_(), str(by_words)):
        assert ASKED in text and SAID in text and SECRET not in text


def test_a_pair_shows_its_prompt_once(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [ROWS["a pair"]])
    content = content_of(gradattr.report(np.eye(1), np.eye(1), data=data, out=tmp_path / "report.html"))
    assert content["rows"]["0"]["fields"] == [["user", ASKED], ["chosen", SAID], ["rejected", "no"]]


def test_rows_are_grouped_by_another_column_only_if_it_is_named(tmp_path):
    rows = [{"prompt": "p", "completion": "c", "customer": f"customer-{at % 2}"} for at in range(8)]
    store = store_of_rows(tmp_path / "train", rows, np.eye(8))
    scores, out = gradattr.score(store, store), tmp_path / "report.html"
    assert "customer" not in gradattr.report(scores, out=out).read_text("utf-8")
    with pytest.raises(GradattrError, match="by="):
        gradattr.plot(scores, "groups")
    with pytest.raises(GradattrError, match="target_by=.* by="):
        gradattr.report(scores, out=out, target_by="customer")
    content = content_of(gradattr.report(scores, out=out, by="customer"))
    assert content["groups"]["names"] == content["map"]["names"] == ["customer-0", "customer-1"]
