import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from gradattr import GradattrError
from tests.data.styles import CHATML_TAGGED, GEMMA, LLAMA2, LLAMA3, MISTRAL, QWEN3, STYLES, styled_tokenizer
from tests.data.support import END, assistant, examples_of, labels_of, system, text_and_labels, user, written
from tests.tiny import CHATML, tiny_tokenizer

CHAT = [user("How long?"), assistant("the rice takes ten"), user("And then?"), assistant("the pan is hot")]
TOOLS = [{"type": "function", "function": {"name": "climb", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "climb", "arguments": '{"metres": 5}'}}
TOOL_USE = {
    "messages": [user("Up"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "at 5"}]
    + [assistant("Done")],
    "tools": TOOLS,
}
CALL_TEXT = '{"name": "climb", "arguments": {"metres": 5}}'


@pytest.mark.parametrize("style", STYLES)
def test_ids_are_the_templates_own(style):
    tokenizer = styled_tokenizer(STYLES[style][0])
    ids = examples_of([{"messages": CHAT}], tokenizer).sequences(0)[0].ids
    assert ids.tolist() == tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert ids[:2].tolist() != [tokenizer.bos_token_id] * 2


@pytest.mark.parametrize("style", STYLES)
def test_labels_are_the_assistants_turns_with_their_ends(style):
    template, end = STYLES[style]
    tokenizer = styled_tokenizer(template)
    row = {"messages": CHAT if style == "gemma" else [system("Be brief."), *CHAT]}
    lead = " " if style in ("llama2", "mistral") else ""  # the space is part of the first word's token
    thought = "<think></think>" if style == "qwen3" else ""
    expected = [f"{lead}the rice takes ten{end}", f"{lead}{thought}the pan is hot{end}"]
    assert labels_of(row, tokenizer) == expected
    assert labels_of(row, tokenizer, loss_on="last") == expected[1:]


@given(st.lists(st.sampled_from(["", "a", "assistant", "é 日本", " a\n", "\n", END, "user\n"]), min_size=2, max_size=6))
def test_turns_are_found_whatever_they_say(texts):
    messages = [(assistant if index % 2 else user)(text) for index, text in enumerate(texts)]
    assert labels_of({"messages": messages}) == [text + END for text in texts[1::2]]


def test_reasoning_carries_a_loss_only_where_the_template_keeps_it():
    messages = [user("a"), assistant("<think>one</think>b"), user("c"), assistant("<think>two</think>d")]
    assert labels_of({"messages": messages}, tiny_tokenizer(QWEN3)) == ["b" + END, "<think>two</think>d" + END]


def test_a_template_that_trims_is_followed():
    row = {"messages": [user("a"), assistant("  b \n")]}
    assert labels_of(row, styled_tokenizer(LLAMA3)) == ["b<|eot_id|>"]


def test_a_tokenizer_without_offsets_gives_the_same_labels():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.add_tokens(["<|im_start|>", END])
    tokenizer.chat_template = CHATML
    assert not tokenizer.is_fast
    assert labels_of({"messages": CHAT}, tokenizer) == ["the rice takes ten" + END, "the pan is hot" + END]


def test_tools_go_through_a_template_that_has_a_place_for_them(capsys):
    text, labels = text_and_labels(TOOL_USE, tiny_tokenizer(QWEN3))
    assert labels == [f"CALL {CALL_TEXT}{END}", "<think></think>Done" + END]
    assert "<|im_start|>tool\nat 5" in text
    assert "<tools>" not in capsys.readouterr().err


@pytest.mark.parametrize("template", [CHATML, LLAMA3, MISTRAL])
def test_tools_that_a_template_would_drop_are_written_out(template, capsys):
    text, labels = text_and_labels(TOOL_USE, styled_tokenizer(template))
    assert len(labels) == 2 and f"<tool_call>\n{CALL_TEXT}\n</tool_call>" in labels[0]
    assert '<tools>\n{"type": "function"' in text and "<tool_response>\nat 5\n</tool_response>" in text
    assert "<tool_call>" in capsys.readouterr().err


@pytest.mark.parametrize("chat_format", ["plain", "tulu", "llama2"])
def test_a_built_in_format_says_that_it_writes_tools_out(chat_format, capsys):
    labels = labels_of(TOOL_USE, chat_format=chat_format)
    assert f"<tool_call>\n{CALL_TEXT}\n</tool_call>" in labels[0] and "<tool_call>" in capsys.readouterr().err


def test_calls_keep_their_layout_in_a_template_without_a_list_of_tools(capsys):
    text, labels = text_and_labels(TOOL_USE, tiny_tokenizer(QWEN3.replace("if tools", "if false")))
    assert labels[0] == f"CALL {CALL_TEXT}{END}" and "Up\n\n<tools>\n" in text and "<|im_start|>tool\nat 5" in text
    assert "<tools>" in capsys.readouterr().err


def test_a_template_that_needs_arguments_as_text_gets_them():
    template = QWEN3.replace("call.function | tojson", "call.function.name + call.function.arguments")
    assert labels_of(TOOL_USE, tiny_tokenizer(template))[0] == 'CALL climb{"metres": 5}' + END


@pytest.mark.parametrize(
    ("calls", "template", "expected"),
    [
        ("climb(5)", CHATML.replace("m['content']", "m.content + m.get('function_calls', '')"), "climb(5)"),
        ("climb(5)", CHATML, "<tool_call>\nclimb(5)\n</tool_call>"),
        ([CALL["function"]], QWEN3, f"<think></think>CALL {CALL_TEXT}"),
        (f"[{CALL_TEXT}]", None, f"<tool_call>\n{CALL_TEXT}\n</tool_call>"),
    ],
)
def test_function_calls_are_learnt_whether_or_not_the_template_knows_them(calls, template, expected):
    row = {"messages": [user("Up"), assistant(None, function_calls=calls)]}
    assert labels_of(row, tiny_tokenizer(template)) == [expected + END]


@pytest.mark.parametrize("end", ["<|end|><|eot_id|>", "<|eot_id|>\n</s>", "<|end|> OVER<|eot_id|></s>"])
@pytest.mark.parametrize(
    ("asked", "answered"), [("<s>{}<|eot_id|>", "<start_of_turn>{}"), ("<s>{}<start_of_turn>", "{}")]
)
def test_every_token_that_ends_a_reply_has_a_loss(end, asked, answered):
    asked, answered = (turn.format("{{ m.content }}") for turn in (asked, answered))
    turns = "{% if m.role == 'user' %}" + asked + "{% else %}" + answered + end + "{% endif %}"
    tokenizer = styled_tokenizer("{% for m in messages %}" + turns + "{% endfor %}")
    assert labels_of({"messages": CHAT}, tokenizer) == [message["content"] + end for message in CHAT[1::2]]


def test_the_opening_of_the_next_turn_is_no_end_token():
    template = CHATML.replace("<|im_end|>\n", END).replace("if add_generation_prompt", "if true")
    assert labels_of({"messages": CHAT}, tiny_tokenizer(template)) == [m["content"] + END for m in CHAT[1::2]]


def test_a_tool_result_inside_the_calling_turn_carries_no_loss():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'tool' %}{{ '=' + m.content + '<|im_end|>' }}"
        "{% elif m.tool_calls %}{{ '<|im_start|>' + m.tool_calls[0].function.name + '()' }}"
        "{% elif m.role == 'user' %}{{ m.content }}{% else %}{{ '<|im_start|>' + m.content + '<|im_end|>' }}"
        "{% endif %}{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"
    )
    assert labels_of(TOOL_USE, tiny_tokenizer(template)) == ["climb()", "Done" + END]


def test_a_dropped_system_turn_is_reported(capsys):
    tokenizer = tiny_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    assert "brief" not in text_and_labels({"messages": [system("Be brief."), *CHAT]}, tokenizer)[0]
    assert "system turns" in capsys.readouterr().err


def test_a_dropped_reply_is_refused():
    with pytest.raises(GradattrError, match="message 2"):
        examples_of([{"messages": CHAT}], tiny_tokenizer(CHATML.replace(" + m['content']", "")))


def test_the_templates_own_refusal_is_passed_on():
    with pytest.raises(GradattrError, match="record 2: .*no system turns"):
        examples_of([{"messages": CHAT}, {"messages": [system("s"), *CHAT]}], styled_tokenizer(GEMMA))


def test_a_tokenizer_that_escapes_control_tokens_is_not_second_guessed():
    tokenizer = tiny_tokenizer()
    tokenizer.sanitize_control_tokens = True
    assert labels_of({"prompt": "a", "completion": "b"}, tokenizer) == ["b" + END]
    with pytest.raises(GradattrError, match=f"{re.escape(END)}.*input_ids"):
        examples_of([{"prompt": END, "completion": "b"}], tokenizer)


def test_the_date_in_a_template_is_fixed():
    tokenizer = tiny_tokenizer("\n{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + CHATML)
    assert text_and_labels({"messages": CHAT}, tokenizer)[0].startswith("\n26 Jul 2024<|im_start|>")


def test_a_rows_template_settings_are_used():
    tokenizer = tiny_tokenizer("{{ mood }}" + CHATML)
    assert text_and_labels({"messages": CHAT, "chat_template_kwargs": {"mood": "calm"}}, tokenizer)[0][:4] == "calm"
    tokenizer = tiny_tokenizer("{{ enable_thinking }}" + CHATML)
    assert text_and_labels({"messages": CHAT, "enable_thinking": "false"}, tokenizer)[0][:5] == "False"


def test_a_template_file_is_recorded_by_its_text(tmp_path):
    path = written(tmp_path / "mine.jinja", CHATML_TAGGED)
    first = examples_of([{"messages": CHAT}], chat_format=str(path), loss_on="generation")
    path.unlink()
    again = examples_of([{"messages": CHAT}], **first.record()["token_options"])
    assert again.hashes == first.hashes and first.marked(0).endswith(f"⟦the pan is hot{END}\n⟧")
    with pytest.raises(GradattrError, match="mine.jinja"):
        examples_of([{"messages": CHAT}], chat_format=str(path))


def test_generation_needs_tags():
    with pytest.raises(GradattrError, match="--target-loss-on generation"):
        examples_of([{"messages": CHAT}], loss_on="generation", prefix="target_")


PREAMBLE = (
    "<s>Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("auto", "<s>User: Add\n\n1 2\n\nAssistant: three</s>"),
        ("plain", "<s>User: Add\n\n1 2\n\nAssistant: three</s>"),
        ("raw", "<s>Add\n\n1 2three</s>"),
        ("tulu", "<s><|user|>\nAdd\n\n1 2\n<|assistant|>\nthree</s>"),
        ("llama2", "<s>[INST] Add\n\n1 2 [/INST] three </s>"),
        (
            "alpaca",
            PREAMBLE.format(", paired with an input that provides further context")
            + "\n\n### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\nthree</s>",
        ),
    ],
)
def test_built_in_formats(name, expected):
    row = {"instruction": "Add", "input": "1 2", "output": "three"}
    text, labels = text_and_labels(row, styled_tokenizer(None), chat_format=name)
    assert text == expected
    assert [label.replace(" ", "") for label in labels] == ["three</s>"]


def test_the_llama2_format_equals_its_template():
    rows, tokenizer = [{"messages": [system("Be brief."), *CHAT]}], styled_tokenizer(LLAMA2)
    assert examples_of(rows, tokenizer, chat_format="llama2").hashes == examples_of(rows, tokenizer).hashes


def test_documents_get_one_bos_and_one_eos():
    for text in ("the pan", "<s>the pan</s>"):
        assert text_and_labels({"text": text}, styled_tokenizer(None)) == ("<s>the pan</s>", ["the pan</s>"])


def test_a_misspelt_format_is_refused():
    with pytest.raises(GradattrError, match="tulu"):
        examples_of(["a"], chat_format="tullu")
