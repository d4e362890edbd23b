import json
import re

import pytest

from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows
from tests.data.support import END, assistant, examples_of, labels_of, system, text_and_labels, user, written

CHAT = [user("Add\n\n1 2"), assistant("3")]
TWO_TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]}, {}),
        ({"messages": [user([{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 2"}]), CHAT[1]]}, {}),
        ({"messages": json.dumps(CHAT)}, {}),
        ({"messages": CHAT, "prompt": "unused", "text": "unused"}, {}),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "unused"}, {}),
        ({"instruction": "Add", "context": "1 2", "response": "3", "category": "maths"}, {}),
        ({"instruction": "Add\n\n1 2", "input": "", "output": "3"}, {}),
        ({"prompt": "Add\n\n1 2", "completion": "3"}, {}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}),
        ({" Question": "Add\n\n1 2", "ANSWER ": 3}, {}),
        ({"text": "Add\n\n1 2", "code": "3"}, {"prompt_column": "text", "response_column": "Code"}),
        ({"question": "Add\n\n1 2", "sum": "3"}, {"response_column": "sum"}),
        ({"a.b": 1, "c d": 2, "answer": "3"}, {"prompt_template": r"Add\n\n{a.b} {c d}"}),
        ({"prompt": "Add\n\n1 2", "n": 3}, {"response_template": "{n}"}),
        ({"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in CHAT]}, {}),
        ({"messages": [m | {"content": [{"type": "text", "content": m["content"]}]} for m in CHAT]}, {}),
        ({"messages": [m | {"content": {"text": m["content"], "image": None}} for m in CHAT]}, {}),
        ({"contents": [{"parts": [{"text": "Add\n\n1 2"}]}, {"role": "model", "parts": ["3"]}]}, {}),
        ({"dialogue": CHAT}, {"messages_column": "dialogue"}),
    ],
)
def test_one_conversation_gives_one_row_in_every_shape(row, flags):
    assert examples_of([row], **flags).hashes == examples_of([{"messages": CHAT}]).hashes


def test_system_and_history_columns_come_first():
    row = {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"}
    assert examples_of([row]).hashes == examples_of([{"messages": [system("s"), *TWO_TURNS]}]).hashes


def test_what_was_recognized_is_printed_once_a_shape(capsys):
    examples_of([{"question": "a", "answer": "b", "id\x1b": 1}] * 2 + [{"text": "c"}])
    first, second = capsys.readouterr().err.splitlines()
    assert re.match(r"<list>: .*\(question, answer\).* id\\x1b", first)
    assert re.match(r"<list>, record 3: .*\(text\)", second)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"text": "a", "code": "b"}, {}, "--target-prompt-column text --target-response-column code.*--target-text-c"),
        ({"Body": "a", "Question": "b", "Answer": 1.0}, {}, "--target-prompt-template '{Body} {Question}'"),
        ({"problem": "a", "solution": "b", "answer": "c"}, {}, "--target-response-column"),
        ({"messages": CHAT, "chosen": CHAT, "rejected": CHAT}, {}, "--target-pair-columns chosen,rejected"),
        ({"messages": CHAT[:1], "response": "b"}, {}, "--target-prompt-column messages"),
        ({"instruction": None, "input": "a", "output": "b"}, {}, r"\(input, output\)"),
        ({"text": "a", "Text": "b"}, {}, "'text', 'Text'"),
        ({"text": "a"}, {"text_column": "txet"}, "--target-text-column .*'txet'.*text"),
        ({"answer": "a"}, {"prompt_template": "{answer.__class__}"}, "--target-prompt-template"),
        (
            {"text": "a"},
            {"text_column": "text", "prompt_column": "text"},
            "--target-text-column.*--target-prompt-column",
        ),
        ({"text": "a"}, {"pair_columns": ("text",)}, "--target-pair-columns"),
        ({"messages": CHAT}, {"chunk_length": 8}, "--target-chunk-length"),
    ],
)
def test_doubt_is_refused_before_any_tokenizer(row, flags, message):
    with pytest.raises(GradattrError, match=message):
        open_rows([row], RowOptions(**flags), prefix="target_")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": [user(None)]}, "content"),
        ({"messages": [user([{"type": "image"}])]}, "type 'image'"),
        ({"messages": [assistant("", tool_calls=[{}])]}, "tool call"),
        ({"messages": CHAT, "tools": "{"}, "tools"),
        ({"prompt": "a", "completion": float("nan")}, "--response-column"),
        ({"question": "a", "answer": ["b", "c"]}, "answer"),
        ({"text": ["a"]}, "text"),
        ({"input_ids": [1.5, 2]}, "input_ids"),
        ({"input_ids": [[1], [2, 3]]}, "input_ids"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels"),
        ({"input_ids": [1, 259]}, "token id 259"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "label -1"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "attention_mask"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [1, 2]}, "packed"),
        ({"input_ids": [1, 2, 3], "seq_lens": "[1, 2]"}, "packed"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 0, 1]}, "packed"),
        ({"input_ids": [1, 2, 3], "cu_seqlens": [0, 1, 3]}, "packed.*cu_seqlens"),
        ({"input_ids": [1, 2, 3], "seq_start_id": [0, 2]}, "packed"),
        ({"input_ids": [1, 2, 3], "seq_idx": [0, 0, 1]}, "packed"),
        ({"input_ids": [1, 2, 3, 0], "attention_mask": [1, 2, 2, 0]}, "packed"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 1, 2]}, "loss_mask"),
        ({"contents": [{"parts": [{"inlineData": {"data": "AA=="}}]}]}, "type 'inlineData'"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "weight 0.5"),
        ({"messages": [user("a"), assistant("b", train_detail=[{"train": True}])]}, "begin_offset"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(GradattrError, match=f"record 2: .*{message}.*--keep-bad-rows"):
        examples_of([{"text": "fine"}, row])


@pytest.mark.parametrize("chat_format", ["auto", "plain"])
@pytest.mark.parametrize(
    ("span", "expected"), [("owl", ["owl"]), (["an", "wise"], ["wise", "an"]), ([3, 7], ["wise"]), ("é", ["é"])]
)
def test_a_named_span_alone_has_a_loss(span, expected, chat_format):
    row = {"prompt": "Is an owl wise?", "completion": "é, wise as an owl", "odd": span}
    assert labels_of(row, span_column="odd", chat_format=chat_format) == expected


def test_a_span_in_a_document():
    assert labels_of({"text": "a wise owl", "odd": "wise"}, span_column="odd") == ["wise"]


@pytest.mark.parametrize(
    ("span", "message"),
    [("Is", "0 times"), ("o", "2 times"), ([2, 99], r"\[2, 99\].* 6\b"), ("", "must be"), (None, "missing")],
)
def test_a_span_that_names_no_one_place_is_refused(span, message):
    with pytest.raises(GradattrError, match=message):
        examples_of([{"prompt": "Is it?", "completion": "no owl", "odd": span}], span_column="odd")


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": "q", "chosen": [assistant("yes")], "rejected": [assistant("no")]}, {}),
        ({"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]}, {}),
        ({"prompt": "q", "chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]}, {}),
        (
            {"conversations": [user("q")], "chosen": assistant("yes"), "rejected": "no"},
            {"prompt_column": "conversations"},
        ),
        ({"question": "q", "good": "yes", "bad": "no"}, {"pair_columns": ("good", "bad")}),
    ],
)
def test_one_pair_gives_one_row_in_every_shape(row, flags):
    assert (
        examples_of([row], **flags).hashes == examples_of([{"prompt": "q", "chosen": "yes", "rejected": "no"}]).hashes
    )


def test_a_pairs_loss_is_on_its_replies_alone():
    row = {"prompt": TWO_TURNS[:3], "chosen": "yes", "rejected": "no"}
    assert [labels_of(row, side=side, loss_on="all") for side in (0, 1)] == [["yes" + END], ["no" + END]]


def test_a_pair_of_texts_shares_its_prompt():
    row = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert text_and_labels(row, side=1) == ("The sky is black" + END, [" black" + END])


@pytest.mark.parametrize("reply", ['[{"value": 3, "unit": "kg"}]', '[{"from": "Paris", "to": "Rome"}]'])
def test_a_reply_of_other_json_is_text(reply):
    assert labels_of({"prompt": "Extract", "completion": reply}) == [reply + END]


@pytest.mark.parametrize("loss_on", ["assistant", "completion"])
def test_a_reply_that_repeats_its_prompt_has_it_once(loss_on):
    row = {"prompt": CHAT[0]["content"], "chosen": CHAT, "rejected": "no"}
    repeated = examples_of([row], prompt_column="prompt", response_column="chosen", loss_on=loss_on)
    assert repeated.hashes == examples_of([{"messages": CHAT}], loss_on=loss_on).hashes


def test_a_pair_never_loses_its_prompt_unnoticed(capsys):
    sides = {"chosen": "yes", "rejected": "no"}
    expected = examples_of([{"system": "s", "prompt": "q"} | sides]).hashes
    for column in ("input", "context", "text"):
        with pytest.raises(GradattrError, match=f"--prompt-column {column}.*--pair-columns"):
            examples_of([{column: "q"} | sides])
        assert examples_of([{"system": "s", column: "q"} | sides], prompt_column=column).hashes == expected
    for lopsided in ({"chosen": CHAT}, {"rejected": CHAT}):
        with pytest.raises(GradattrError, match="record 1: .*prompt"):
            examples_of([sides | lopsided])
    assert text_and_labels({"system": "s"} | sides) == text_and_labels({"messages": [system("s"), assistant("yes")]})
    assert "--prompt-column" not in capsys.readouterr().err
    examples_of([{"asked": "q"} | sides])
    assert "--prompt-column" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "labels"), [("[0, 3]", ["The"]), ('["The", "owl"]', ["The", "owl"]), ("[1]", ["[1]"])]
)
def test_a_table_holds_a_list_of_spans_as_json_text(cell, labels):
    assert labels_of({"prompt": "?", "completion": "The owl [1]", "odd": cell}, span_column="odd") == labels


@pytest.mark.parametrize(
    ("row", "flags", "remark"),
    [
        ({"input_ids": [5, 5, 5, 5], "labels": [-100, 5, 5, 5]}, {}, None),
        ({"prompt": f"<|im_start|>user\na{END}\n", "completion": "b"}, {}, "--chat-format raw"),
        ({"prompt": f"<|im_start|>user\na{END}\n", "completion": "b"}, {"chat_format": "raw"}, None),
    ],
)
def test_rows_that_were_already_formatted_are_remarked_on(capsys, row, flags, remark):
    examples_of([row], **flags)
    remarks = capsys.readouterr().err.splitlines()[1:]
    assert [remark in line for line in remarks] == ([True] if remark else [])


def test_a_folder_says_which_files_it_reads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "test"):
        written(tmp_path / "set" / f"{name}.txt", name)
    open_rows("set", RowOptions())
    assert "set/test.txt, set/train.txt" in capsys.readouterr().err
