"""Whatever in a row changes what should be learned is honoured, or named in a note."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows
from gradattr.data.trained_text import trained_passages
from tests.data.styles import LLAMA3, QWEN3, styled_tokenizer
from tests.data.support import END, assistant, examples_of, jsonl, labels_of, system, text_and_labels, user, written
from tests.tiny import CHATML, tiny_tokenizer

CHAT = [user("a"), assistant("b")]
SCHEMA = {"name": "climb", "parameters": {"type": "object"}}
CALL = {"name": "climb", "arguments": {"metres": 5}}
RESULT = '{"at": 5}'
REASONS = CHATML.replace("m['content']", "m.get('reasoning_content', '') + m.content")


@pytest.fixture
def notes(capsys):
    """Tokenize rows and return the notes, except those that say which columns were read."""

    def run(rows, tokenizer=None, **options):
        capsys.readouterr()
        examples_of(rows, tokenizer, **options).close()
        return "\n".join(
            line
            for line in capsys.readouterr().err.splitlines()
            if "not used: " not in line and ": read as " not in line
        )

    return run


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("weight", 0, 1),
        ("loss", False, True),
        ("loss_scale", 0.0, 1.0),
        ("train", False, True),
        ("Training", "false", "True"),
        ("loss_weight", 0.0, 1.0),
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, None),
        ("masked", True, False),
    ],
)
def test_a_turn_that_is_not_trained_on_has_no_loss(notes, key, off, on):
    turns = [user("a") | {key: off}, assistant("b", **{key: off}), user("c"), assistant("d", **{key: on})]
    assert labels_of({"messages": turns}) == labels_of({"messages": turns}, chat_format="plain") == ["d" + END]
    assert notes([{"messages": turns}]) == ""


@given(st.lists(st.tuples(st.sampled_from(["a", "é ", " b", "\n"]), st.booleans()), min_size=1, max_size=5))
def test_parts_and_offsets_put_the_loss_on_the_same_characters(pieces):
    parts = [{"type": "text", "text": text, "train": train} for text, train in pieces]
    details, whole = [], ""
    for text, train in pieces:
        details.append({"begin_offset": len(whole), "end_offset": len(whole + text) - 1, "train": train})
        whole += text
    trained = "".join(text for text, train in pieces if train)
    for reply in (assistant(parts), assistant(whole, train_detail=details)):
        assert "".join(labels_of({"messages": [user("q"), reply]})) == (trained and trained + END)


def test_masked_parts_follow_a_template_that_trims_and_are_refused_by_one_that_rewrites():
    parts = [{"text": " <think>no</think>", "weight": 0}, {"text": " the pan "}]
    messages = [user("q"), assistant(parts), *CHAT]
    assert labels_of({"messages": messages}, styled_tokenizer(LLAMA3))[0] == " the pan<|eot_id|>"
    with pytest.raises(GradattrError, match="record 1"):
        examples_of([{"messages": messages}], tiny_tokenizer(QWEN3))


@pytest.mark.parametrize("more", [{}, {"labels": [5, 6, 7, 8]}])
def test_token_ids_follow_their_loss_mask(more):
    examples = examples_of([{"input_ids": [5, 6, 7, 8], "loss_mask": [0.0, 1.0, 0.0, 1.0]} | more])
    assert examples.sequences(0)[0].labels.tolist() == [-100, 6, -100, 8]


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ({"messages": CHAT, "label": 0}, {}, "(label)"),
        ({"text": "a", "reward": -1.5, "sampleWeight": 0}, {}, "(reward, sampleWeight)"),
        ({"input_ids": [5, 6], "advantages": [0.1, 0.2]}, {}, "(advantages)"),
        ({"messages": CHAT, "train": False}, {}, "(train)"),
        ({"messages": CHAT, "mask": "Assistant"}, {}, "(mask)"),
        ({"messages": CHAT, "rejected_response": "c"}, {}, "(rejected_response)"),
        ({"question": "a", "Complex_CoT": "so", "response": "b"}, {}, "(Complex_CoT)"),
        ({"messages": CHAT, "images": ["a.png"]}, {}, "(images)"),
        ({"messages": CHAT, "functions": "def f(): ..."}, {}, "functions"),
        ({"messages": [system("s"), *CHAT], "system": "t"}, {}, "system"),
        ({"input_ids": [5, 6], "labels": [5, 6], "completion_mask": [0, 1]}, {}, "(completion_mask)"),
        ({"messages": [user("a"), assistant([{"text": "b", "mask": 1}])]}, {}, "(mask)"),
        ({"messages": [user("a") | {"train": True}, CHAT[1]]}, {}, "(user)"),
        ({"messages": [user("a"), assistant("b", loss=False)]}, {"loss_on": "all"}, "--loss-on all"),
        ({"messages": [user("a"), assistant("b", weight=0)]}, {"loss_on": "completion"}, "--loss-on completion"),
        ({"messages": [user("a"), assistant("b", citations=["c"], mood="d")]}, {}, "(citations, mood)"),
        ({"messages": [user("a"), assistant("b", thinking="b")]}, {}, "(thinking)"),
        ({"messages": [user("a"), assistant("b", thinking="c")]}, {"chat_format": "tulu"}, "(thinking)"),
        ({"prompt": "a", "completion": " \n"}, {}, "empty reply"),
        ({"prompt": "a", "chosen": "b", "rejected": ""}, {}, "empty reply"),
        ({"prompt": "Once upon", "completion": "Once upon a time"}, {}, "repeats the prompt"),
        ({"prompt": "Why so?", "chosen": "Q: Why so? A: a", "rejected": "Q: Why so? A: b"}, {}, "repeats the prompt"),
        ({"prompt": "q", "chosen": CHAT, "rejected": [user("a"), assistant("c")]}, {}, "prompt column"),
    ],
)
def test_what_has_no_effect_is_named_and_counted(notes, row, flags, words):
    [line] = notes([{"messages": CHAT}, row, row], **flags).splitlines()
    assert line.startswith("2 rows ") and words in line and line.endswith("(first: <list>, record 2).")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 1, "date": "today", "topic": "x", "gradattr_score": 0.3, "images": []},
        {"messages": CHAT, "label": True, "weight": 1.0, "mask": "User", "reward": None},
        {"messages": [system("s"), user("a"), assistant("b", id="m1", reasoning_content="")], "system": "s"},
        {"prompt": "Hi", "chosen": "Hi there", "rejected": "Hi you"},
        {"prompt": "Thank you", "completion": "Thank you!"},
        {"input_ids": [5, 6, 0], "attention_mask": [2, 2, 0], "cu_seqlens": [0, 2, 3], "document_ids": ["a", "b"]},
    ],
)
def test_what_changes_nothing_gets_no_note(notes, row):
    assert notes([row]) == ""


def test_a_field_is_named_only_where_the_template_leaves_it_out(notes):
    thinking = [user("a"), assistant("b", reasoning_content="the same thought")]
    assert notes([{"messages": thinking * 2}], tiny_tokenizer(REASONS)) == ""
    only_last = REASONS.replace(
        "m.get('reasoning_content', '')", "(m.get('reasoning_content', '') if loop.last else '')"
    )
    assert notes([{"messages": thinking}, {"messages": thinking * 2}], tiny_tokenizer(only_last)).startswith("1 row ")
    named = CHATML.replace("m['content']", "(m.name if m.name and m.role == 'user' else '') + m.content")
    assert notes([{"messages": [user("a") | {"name": "Bo"}, assistant("b")]}], tiny_tokenizer(named)) == ""
    assert "(name)" in notes([{"messages": [user("a"), assistant("b", name="Bo")]}], tiny_tokenizer(named))


def test_think_tags_are_named_only_where_the_template_drops_them(notes):
    thinking, empty = ([user("b"), assistant(f"<think>{thought}</think>c")] for thought in ("b", "\n"))
    rows = [{"messages": messages} for messages in (thinking, empty * 2, thinking * 2)]
    assert notes(rows) == ""
    assert notes(rows, tiny_tokenizer(QWEN3)).startswith("1 row with reasoning")


def test_text_that_a_template_drops_beside_a_call_is_named(notes):
    template = CHATML.replace("m['content']", "(m.tool_calls[0].function.name if m.tool_calls else m.content)")
    row = {"messages": [user("a"), assistant("Let me see.", tool_calls=[CALL])]}
    assert "assistant turns" in notes([row], tiny_tokenizer(template))


@pytest.mark.parametrize(
    "part",
    [{"type": "reasoning", "value": "so "}, {"type": "thinking", "thinking": "so "}, {"text": "so ", "thought": True}],
)
def test_reasoning_in_a_part_is_the_reasoning_field(part):
    assert labels_of({"messages": [user("a"), assistant([part, "b"])]}, tiny_tokenizer(REASONS)) == ["so b" + END]


TOOL_LAYOUTS = {
    "glaive": {
        "system": "s",
        "tools": json.dumps([SCHEMA]),
        "conversations": [
            {"from": who, "value": text}
            for who, text in {
                "human": "a",
                "function_call": json.dumps(CALL),
                "observation": RESULT,
                "gpt": "b",
            }.items()
        ],
    },
    "functions": {
        "functions": [SCHEMA],
        "messages": [system("s"), user("a"), assistant(None, function_call=CALL)]
        + [{"role": "function", "name": "climb", "content": RESULT}, assistant("b")],
    },
    "ms-swift": {
        "tools": [json.dumps(SCHEMA)],
        "messages": [system("s"), user("a"), assistant(""), {"role": "tool_call", "content": json.dumps(CALL)}]
        + [{"role": "tool_response", "content": RESULT}, assistant("b")],
    },
    "llamafactory": {
        "tools": [{"type": "function"} | SCHEMA],
        "messages": [system("s"), user("a"), assistant([{"type": "tool_call", "value": json.dumps(CALL)}])]
        + [{"role": "tool", "content": [{"type": "text", "value": RESULT}]}, assistant("b")],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "s"}],
        "tools": [{"name": "climb", "input_schema": SCHEMA["parameters"]}],
        "messages": [user("a"), assistant([{"type": "tool_use", "id": "1", "name": "climb", "input": {"metres": 5}}])]
        + [user([{"type": "tool_result", "tool_use_id": "1", "content": RESULT}]), assistant("b")],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
        "tools": [{"functionDeclarations": [SCHEMA]}],
        "contents": [
            {"role": "user", "parts": [{"text": "a", "functionCall": None}]},
            {"role": "model", "parts": [{"text": None, "functionCall": {"name": "climb", "args": {"metres": 5}}}]},
            {"parts": [{"functionResponse": {"name": "climb", "response": {"at": 5}}}]},
            {"role": "model", "parts": [{"text": "b"}]},
        ],
    },
}


@pytest.mark.parametrize("template", [QWEN3, CHATML])
@pytest.mark.parametrize("layout", TOOL_LAYOUTS)
def test_tools_give_one_row_in_every_layout(layout, template):
    turns = [assistant("", tool_calls=[{"type": "function", "function": CALL}]), {"role": "tool", "content": RESULT}]
    openai = {"messages": [system("s"), user("a"), *turns, assistant("b")]}
    openai["tools"] = [{"type": "function", "function": SCHEMA}]
    tokenizer, row = tiny_tokenizer(template), TOOL_LAYOUTS[layout]
    in_table = {column: cell if isinstance(cell, str) else json.dumps(cell) for column, cell in row.items()}
    assert text_and_labels(row, tokenizer) == text_and_labels(openai, tokenizer)
    if layout != "anthropic":  # whose system cell could as well be text
        assert text_and_labels(in_table, tokenizer) == text_and_labels(openai, tokenizer)


@pytest.mark.parametrize("prompt", ["\n\nHuman: Why?\n\nAssistant:", "The sky is", "Q: Why?\n"])
def test_a_pair_that_repeats_its_prompt_has_it_once(notes, prompt):
    sides = {"chosen": " blue", "rejected": " black"}
    repeated = {"prompt": prompt} | {side: prompt + text for side, text in sides.items()}
    assert examples_of([repeated]).hashes == examples_of([{"prompt": prompt} | sides]).hashes
    assert "read once" in notes([repeated])


def test_a_reply_loses_a_copy_of_its_prompt_only_in_a_transcript():
    assert labels_of({"prompt": "Q: Why? A:", "completion": "Q: Why? A: So."}) == [" So." + END]
    assert labels_of({"prompt": "Once upon", "completion": "Once upon a time"}) == ["Once upon a time" + END]


def test_reports_show_reasoning_once():
    rows = open_rows(
        [{"messages": [user("a"), assistant([{"type": "thinking", "thinking": "so"}, "b"])]}], RowOptions()
    )
    assert trained_passages(rows, next(iter(rows))) == [("user", "a"), ("assistant", "so\nb")]


def test_history_follows_the_conversations_system_turn():
    row = {"history": [["c", "d"]], "messages": [system("s"), *CHAT]}
    assert text_and_labels(row) == text_and_labels({"messages": [system("s"), user("c"), assistant("d"), *CHAT]})


IDS = {"input_ids": [5, 6, 7]}
EXCHANGE = {"prompt": "a", "completion": "b"}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (IDS | {"target_ids": [-100, 6, 7]}, "target_ids"),
        (IDS | {"token_type_ids": "[0, 1, 1]"}, "token_type_ids"),
        (IDS | {"prompt_len": 2}, "prompt_len"),
        (EXCHANGE | {"ignore": True}, "ignore"),
        (EXCHANGE | {"train_on_inputs": True}, "train_on_inputs"),
        (EXCHANGE | {"is_correct": False}, "is_correct"),
        (EXCHANGE | {"tool_calls": [CALL]}, "tool_calls"),
        (EXCHANGE | {"sys_prompt": "Be brief."}, "sys_prompt"),
        ({"messages": CHAT, "context": "A page."}, "context"),
        ({"messages": [user("a"), assistant([{"text": "Paris", "entity": "LOC"}])]}, "entity"),
        ({"messages": [user("a"), assistant("", tool_calls=[CALL | {"arguments": {"n": None}}])]}, "tool's arguments"),
        ({"messages": CHAT, "tools": [SCHEMA | {"parameters": {"properties": {"n": None}}}]}, "tool's schema"),
        ({"prompt": [*CHAT, user("c")], "completion": [user("c?"), assistant("d")]}, "earlier turns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_further_spellings_are_named(notes, row, name):
    assert any(line.startswith("1 row") and name in line for line in notes([row]).splitlines())


def test_their_harmless_twins_get_no_note(notes):
    rows = [
        IDS | {"length": 3, "id": 1},
        EXCHANGE | {"ignore": False, "train_on_inputs": False, "is_correct": True, "context_length": 9},
        {"messages": CHAT, "instruction": "a"},
        {"messages": [user([{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]), assistant("b")]},
    ]
    assert not [line for line in notes(rows).splitlines() if " row" in line]


def test_a_label_in_a_folders_name_is_named(notes, tmp_path):
    assert "label" in notes(written(tmp_path / "label=false/a.jsonl", jsonl([EXCHANGE])))


@pytest.mark.parametrize("result", [[1, 2], ["Paris", "Rome"], [{"title": "T", "text": "t"}], [{"type": "city"}]])
def test_a_tools_result_that_is_a_list_is_its_json(result):
    def row(content):
        return {"messages": [user("a"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": content}]}

    assert text_and_labels(row(result)) == text_and_labels(row(json.dumps(result)))
    assert text_and_labels(row([{"type": "text", "text": "t"}])) == text_and_labels(row("t"))


@pytest.mark.parametrize("spell", [str, json.dumps])
def test_a_cell_of_messages_may_start_with_any_key(spell):
    row = {"system": [{"type": "text", "text": "s"}], "prompt": [{"name": "n"} | user("a")], "completion": "b"}
    cells = {key: value if isinstance(value, str) else spell(value) for key, value in row.items()}
    assert text_and_labels(cells) == text_and_labels({"messages": [system("s"), *CHAT]})


def test_a_reply_that_repeats_only_the_last_turn_keeps_the_earlier_ones():
    row = {"prompt": [*CHAT, user("c")], "completion": [user("c"), assistant("d")]}
    assert text_and_labels(row) == text_and_labels({"messages": [*CHAT, user("c"), assistant("d")]})


@pytest.mark.parametrize("spell", [lambda cell: cell, str, json.dumps], ids=["objects", "printed", "JSON"])
def test_openais_pairs(spell):
    sides = {"preferred_output": [assistant("b")], "non_preferred_output": [assistant("c")]}
    row = {"input": {"messages": [user("a")], "tools": [SCHEMA], "parallel_tool_calls": True}, **sides}
    row = {column: spell(cell) for column, cell in row.items()}
    usual = {"prompt": "a", "chosen": "b", "rejected": "c", "tools": [SCHEMA]}
    for side in (0, 1):
        assert text_and_labels(row, side=side) == text_and_labels(usual, side=side)


@pytest.mark.parametrize(
    ("row", "flags", "named"),
    [
        ({"messages": CHAT, "label": False}, {}, "--weight-column label"),
        (EXCHANGE | {"kto_tag": "false"}, {}, "--response-column completion"),
        ({"messages": [user("a"), assistant("b", loss_scale=2.0)]}, {}, "loss_scale"),
        ({"chosen": "a b", "rejected": "a c", "tools": [SCHEMA]}, {}, "tools"),
        ({"input_ids": [5, 6, 7, 8], "labels": [6, 7, 8, -100]}, {}, "labels"),
        (EXCHANGE | {"chat_template_kwargs": {"mood": "calm"}}, {"chat_format": "plain"}, "--chat-format"),
        (EXCHANGE | {"enable_thinking": True}, {"chat_format": "tulu"}, "--chat-format"),
        (EXCHANGE, {"text_rows": "paragraph"}, "--text-rows"),
    ],
)
def test_what_would_be_misread_or_ignored_is_refused(row, flags, named):
    with pytest.raises(GradattrError, match=named):
        examples_of([row], **flags)


def test_an_unwanted_reply_is_read_as_the_flags_say():
    rows = [{"messages": CHAT, "label": False}]
    assert examples_of(rows, weight_column="label").weights.tolist() == [-1]
    assert examples_of(rows, messages_column="messages").weights.tolist() == [1]


def test_a_setting_that_the_template_lacks_is_named(notes):
    assert "mood" in notes([EXCHANGE | {"chat_template_kwargs": {"mood": "calm"}}])


def test_an_unused_column_that_first_appears_late_is_listed_once(capsys):
    examples_of([EXCHANGE, EXCHANGE | {"rubric": "a"}, EXCHANGE | {"rubric": "b", "id": 1}])
    assert capsys.readouterr().err.count("rubric") == 1


@pytest.mark.parametrize("row", [IDS, {"text": "a"}])
def test_token_options_that_change_no_row_are_named(notes, row):
    assert "--loss-on" in notes([row], loss_on="last")
    assert "--chat-format" in notes([row], chat_format="tulu")
