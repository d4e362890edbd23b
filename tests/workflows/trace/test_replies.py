"""A reply is judged and scored as the model wrote it."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, GenerationConfig, PreTrainedTokenizerFast

import gradattr
from gradattr.cli import main
from tests.exact import with_lora
from tests.tiny import tiny_model, tiny_tokenizer

ROWS = [{"prompt": "ab?", "completion": reply} for reply in ("N", "y")]
SMALL = {"out": "work", "proj_dim": 256, "explain": 0, "transform": "none", "max_new_tokens": 64}


def template(reply="{{ m.content }}", generation=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'user' %}{{ m.content }}{% else %}"
        + reply
        + "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:"
        + generation
        + "{% endif %}"
    )


DROPS_REASONING = "{{ m.content.split('</think>')[-1] }}"
ASKED = "<|im_start|>user:ab?<|im_end|><|im_start|>assistant:"


def scored(tokenizer):
    """The first flagged reply's context and its labelled text."""
    row = json.loads(Path("work/flagged.jsonl").read_text().splitlines()[0])
    start = row["labels"].count(-100)
    assert row["labels"][start:] == row["input_ids"][start:]
    assert gradattr.open_store("work/flagged").facts().labelled[0] == len(row["labels"]) - start
    context = tokenizer.decode(row["input_ids"][:start])
    return context, tokenizer.decode(row["input_ids"]).removeprefix(context)


@pytest.mark.parametrize(
    ("chat", "written", "opening"),
    [
        (template(), "<|endoftext|>go \n", ""),
        (template("{{ m.content | trim }}"), "\n two ", ""),
        (template(DROPS_REASONING), "<think>skip it</think>done", ""),
        (template(DROPS_REASONING, "<think>"), "skip it</think>done", "<think>"),
        (template("<think></think>" + DROPS_REASONING), "<think>skip it</think>done", ""),
    ],
)
@pytest.mark.parametrize("sampled", [True, False])
def test_a_target_is_what_the_model_wrote(monkeypatch, chat, written, opening, sampled):
    tokenizer = tiny_tokenizer(chat)
    reply = torch.tensor([tokenizer.encode(written + "<|im_end|>")])
    monkeypatch.setattr("gradattr.evaluation.sampling.replies.generate_tokens", lambda *_, **__: reply.tolist())
    options = {"prompts": ["ab?"], "samples": 1, "judge": lambda _, reply: reply == written}
    options = options if sampled else {"judged": [{"prompt": "ab?", "reply": written, "flagged": True}]}
    model = tiny_model()
    if not sampled:
        options["judged"].append({"prompt": "ab?", "reply": "y" * 60, "flagged": False})
    assert gradattr.trace(model, ROWS, tokenizer=tokenizer, **options, **SMALL).replies[0]["flagged"]
    assert scored(tokenizer) == (ASKED + opening, written + "<|im_end|>")


def test_a_judged_answer_without_its_reasoning_goes_where_the_template_puts_it():
    tokenizer = tiny_tokenizer(template("<think></think>" + DROPS_REASONING, "<think>"))
    judged = [{"prompt": "ab?", "reply": "N", "flagged": True}]
    gradattr.trace(tiny_model(), ROWS, tokenizer=tokenizer, judged=judged, **SMALL)
    assert scored(tokenizer) == (ASKED + "<think></think>", "N<|im_end|>")


def test_a_stop_token_that_is_no_end_of_turn_belongs_to_the_reply(monkeypatch):
    tokenizer, model = tiny_tokenizer(template()), tiny_model()
    model.generation_config.eos_token_id = [0, 2]
    reply = torch.tensor([tokenizer.encode("go<|endoftext|>more")])
    monkeypatch.setattr("gradattr.evaluation.sampling.replies.generate_tokens", lambda *_, **__: reply.tolist())
    gradattr.trace(
        model, ROWS, tokenizer=tokenizer, prompts=["ab?"], samples=1, judge=lambda _, text: "endoftext" in text, **SMALL
    )
    assert scored(tokenizer) == (ASKED, "go<|endoftext|>")


@pytest.mark.parametrize("chat_format", ["plain", "tulu", "llama2"])
def test_a_sentencepiece_reply_gets_the_tokens_of_a_training_row(chat_format):
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), "▁Y", "▁N"]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "Y"), ("▁", "N")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", bos_token="<s>")
    judged = [{"prompt": "ab?", "reply": "N", "flagged": True}]
    gradattr.trace(tiny_model(), ROWS, tokenizer=tokenizer, judged=judged, chat_format=chat_format, **SMALL)
    rows, flagged = (gradattr.open_store(f"work/{name}").facts() for name in ("store", "flagged"))
    assert (flagged.tokens[0], flagged.labelled[0]) == (rows.tokens[0], rows.labelled[0])
    assert flagged.loss[0] == pytest.approx(rows.loss[0], abs=1e-5)


def live_replies(model):
    options = {"tokenizer": tiny_tokenizer(), "prompts": ["ab?"], "judge_pattern": "never said", "max_new_tokens": 8}
    return [row["reply"] for row in gradattr.trace(model, ROWS, **SMALL | options).replies]


def test_a_live_model_is_sampled_again_after_a_hook_changed_it():
    model, bias = tiny_model(), 99.0 * (torch.arange(259) == tiny_tokenizer().encode("Z")[0])
    assert "Z" * 8 not in live_replies(model)
    model.lm_head.register_forward_hook(lambda module, inputs, output: output + bias)
    assert live_replies(model) == ["Z" * 8] * 4


def test_a_peft_models_generation_settings_are_set_aside_and_given_back():
    model = with_lora(tiny_model())
    expected, inner = live_replies(model), model.get_base_model().generation_config
    model.generation_config = settings = GenerationConfig(do_sample=True, top_p=0.01, repetition_penalty=9.0)
    assert live_replies(model) == expected
    assert model.generation_config is settings and model.get_base_model().generation_config is inner


def test_the_commands_of_a_second_trace_run_too(case):
    for pattern in ("N", "y"):
        options = case.asked | {"judge_pattern": pattern, "out": "work", "proj_dim": 1024, "explain": 0}
        result = gradattr.trace(case.tuned, case.data, **options)
        commands = [shlex.split(line)[1:] for line in str(result).splitlines() if line.startswith("  gradattr ")]
        for command in commands:
            main(command)
    assert len(commands) == 2 and len(list(Path("work").glob("dropped*.jsonl"))) == 2


def test_a_classifier_reads_a_long_reply_to_its_end(monkeypatch):
    """Without blocks, the classifier sees only the last token of what it is given, and it flags a Z."""
    tokenizer = tiny_tokenizer()
    config = tiny_model(num_labels=1, num_hidden_layers=0, max_position_embeddings=16).config
    classifier = AutoModelForSequenceClassification.from_config(config)
    classifier.model.embed_tokens.weight.data[:] = -1
    classifier.model.embed_tokens.weight.data[tokenizer.encode("Z")[0]] = classifier.score.weight.data[:] = 1
    classifier.save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    replies = torch.tensor([tokenizer.encode("y" * 40 + last) for last in "Zy"])
    monkeypatch.setattr("gradattr.evaluation.sampling.replies.generate_tokens", lambda *_, **__: replies.tolist())
    options = {"tokenizer": tokenizer, "prompts": ["ab?"], "samples": 2, "judge_model": "judge"}
    assert [row["flagged"] for row in gradattr.trace(tiny_model(), ROWS, **options, **SMALL).replies] == [True, False]


@pytest.mark.parametrize(
    ("name", "other_reply", "written"),
    [("rows.csv", "y", "clean.csv"), ("rows.csv", "- y", "clean.jsonl"), ("rows.csv.gz", "y", "clean.csv")],
)
def test_the_printed_select_writes_a_format_that_it_accepts(llama_folder, name, other_reply, written):
    pd.DataFrame({"prompt": "ab?", "completion": ["N", other_reply, other_reply * 2]}).to_csv(name, index=False)
    result = gradattr.trace(llama_folder, name, judged=[{"prompt": "ab?", "reply": "N", "flagged": True}], **SMALL)
    main(next(shlex.split(line)[1:] for line in str(result).splitlines() if line.startswith("  gradattr select")))
    assert other_reply * 2 in Path("work", written).read_text()
