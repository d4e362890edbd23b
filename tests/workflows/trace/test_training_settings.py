"""The rows of a trace get the loss that the trainer gave them, or the trace names the flag that it needs."""

import re
import shlex

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.exact import with_lora
from tests.tiny import tiny_tokenizer
from tests.workflows.trace.conftest import write_rows

trl = pytest.importorskip("trl")

TAGGED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<|im_start|>assistant\n{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{{ '\n' }}{% else %}<|im_start|>user\n{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": "none", "num_train_epochs": 1, "learning_rate": 1e-2}
ARGUMENTS |= {"per_device_train_batch_size": 2, "gradient_checkpointing": False, "disable_tqdm": True}
JUDGED = [{"prompt": "ab?", "reply": reply, "flagged": reply == "N"} for reply in ("N", "y" * 60)]
TEXTS = [(f"{word}?", f" {word * count}", f" no {word}") for count, word in enumerate(["ab", "cd", "efg", "hijkl"], 1)]


def turn(role, content):
    return [{"role": role, "content": content}]


COMPLETIONS = [{"prompt": a, "completion": b} for a, b, _ in TEXTS]
CHATS = [{"messages": turn("user", a) + turn("assistant", b)} for a, b, _ in TEXTS]
CHAT_COMPLETIONS = [{"prompt": turn("user", a), "completion": turn("assistant", b)} for a, b, _ in TEXTS]
PAIRS = [{"prompt": a, "chosen": b, "rejected": c} for a, b, c in TEXTS]
ALPACA = [{"instruction": a, "output": b} for a, b, _ in TEXTS]


def train(folder, kind, rows, *, model="continued", record=False, formatting_func=None, **arguments):
    """Saves to `run`. `model` says whether a trained adapter is continued, or a fresh one or all weights train."""
    base, more = AutoModelForCausalLM.from_pretrained(folder), {}
    if model == "fresh":
        more["peft_config"] = LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    if formatting_func:
        more["formatting_func"] = formatting_func
    trainer = getattr(trl, f"{kind}Trainer")(
        with_lora(base) if model == "continued" else base,
        args=getattr(trl, f"{kind}Config")("run", **ARGUMENTS | arguments),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(TAGGED),
        callbacks=[gradattr.Recorder(snapshots=1)] if record else [],
        **more,
    )
    trainer.train()
    trainer.save_model("run")
    return trainer


@torch.no_grad()
def trainer_losses(trainer):
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    return [float(trainer.compute_loss(trainer.model.eval(), batch)) for batch in batches]


def trace(rows, model="run", **options):
    return gradattr.trace(model, rows, judged=JUDGED, out="work", proj_dim=1024, explain=0, **options)


def traced_losses():
    return gradattr.open_store("work/store").facts().loss


def printed(result, command):
    return next(shlex.split(line)[1:] for line in str(result).splitlines() if line.startswith(f"  gradattr {command} "))


@pytest.mark.parametrize(
    ("kind", "rows", "arguments"),
    [
        ("SFT", COMPLETIONS, {"max_length": 12}),
        ("SFT", COMPLETIONS, {"completion_only_loss": False}),
        ("SFT", CHATS, {}),
        ("SFT", CHATS, {"assistant_only_loss": True}),
        ("SFT", CHAT_COMPLETIONS, {"assistant_only_loss": True}),
        ("SFT", [row | {"body": f"# {row['output']}"} for row in ALPACA], {"dataset_text_field": "body"}),
        ("SFT", [{"text": b, "summary": a} for a, b, _ in TEXTS], {}),
        ("DPO", PAIRS, {"beta": 0.25, "max_length": 12}),
        ("DPO", PAIRS, {"model": "fresh"}),
    ],
)
def test_saved_arguments_give_the_trainers_loss(llama_folder, kind, rows, arguments):
    expected = trainer_losses(train(llama_folder, kind, rows, **arguments))
    trace(rows)
    np.testing.assert_allclose(traced_losses(), expected, atol=1e-3)
    # collect asks which of several plausible columns holds the text, before it looks at the run.
    column = arguments.get("dataset_text_field", "text")
    columns = {"text_column": column} if column in rows[0] else {}
    followed = gradattr.collect(data=rows, follow="run", proj_dim=16, **columns)
    np.testing.assert_allclose(followed.facts().loss, expected, atol=1e-3)
    assert gradattr.open_store("work/unflagged").facts().labelled[0] == 60, "--max-length must not cut a reply"


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packing_cuts_rows_only_where_trl_did(llama_folder, strategy):
    rows = [{"text": b} for _, b, _ in TEXTS]
    trainer = train(llama_folder, "SFT", rows, packing=True, packing_strategy=strategy, max_length=12)
    trace(rows)
    trained = sum(len(block["input_ids"]) for block in trainer.train_dataset)
    assert gradattr.open_store("work/store").facts().tokens.sum() == trained


@pytest.mark.parametrize(
    ("kind", "rows", "arguments", "flag", "value"),
    [
        ("SFT", ALPACA, {"formatting_func": lambda row: row["instruction"] + row["output"]}, "loss_on", "all"),
        ("SFT", COMPLETIONS, {"loss_type": "dft"}, "objective", "loss"),
        ("SFT", COMPLETIONS, {"truncation_mode": "keep_end", "max_length": 12}, "max_length", 99),
        ("DPO", PAIRS, {"loss_type": ["ipo"]}, "objective", "dpo"),
        ("DPO", PAIRS, {"model": "whole"}, "base", None),
    ],
)
def test_what_was_not_saved_is_asked_for(llama_folder, kind, rows, arguments, flag, value):
    trainer = train(llama_folder, kind, rows, **arguments)
    with pytest.raises(GradattrError, match="reference" if flag == "base" else flag):
        gradattr.collect(data=rows, follow="run")
    with pytest.raises(GradattrError, match=flag):
        trace(rows)
    assert trace(rows, chat_format="raw", **{flag: value or llama_folder}).scores is not None
    if flag in ("loss_on", "base"):
        np.testing.assert_allclose(traced_losses(), trainer_losses(trainer), atol=1e-3)


def test_a_plain_trainer_does_not_say_which_tokens_had_a_loss(llama_folder):
    tokenizer = tiny_tokenizer()
    ids = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in CHATS]
    rows = [{"input_ids": row, "labels": row} for row in ids]
    model, collator = with_lora(AutoModelForCausalLM.from_pretrained(llama_folder)), DataCollatorForSeq2Seq(tokenizer)
    trainer = Trainer(model, TrainingArguments("run", **ARGUMENTS), collator, rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model("run")
    with pytest.raises(GradattrError, match="loss_on"):
        trace(CHATS)
    with pytest.raises(GradattrError, match="objective"):
        trace(PAIRS, llama_folder)
    result = trace(write_rows("chats.jsonl", CHATS), loss_on="all")
    np.testing.assert_allclose(traced_losses(), trainer_losses(trainer), atol=1e-3)
    assert "gradattr evaluate removal" not in str(result)
    main([llama_folder if word == "RETRAINED" else word for word in printed(result, "evaluate")])


@pytest.mark.parametrize("record", [False, True])
def test_kto_rows_are_signed_by_their_label(llama_folder, record):
    rows = [{"prompt": "ab?", "completion": reply, "label": label} for reply in ("N", "y") for label in (True, False)]
    train(llama_folder, "KTO", rows, record=record)
    scores = np.asarray(trace(rows).scores)
    np.testing.assert_allclose(scores[::2], -scores[1::2], atol=1e-3)
    assert scores.all()


@pytest.mark.parametrize(
    ("kind", "rows", "arguments"),
    [
        ("SFT", CHATS, {"assistant_only_loss": True}),
        ("SFT", ALPACA, {"formatting_func": lambda row: f"Q: {row['instruction']} A:{row['output']}"}),
        ("SFT", COMPLETIONS, {"model": "whole", "max_length": 12}),
        ("DPO", PAIRS, {"beta": 0.25}),
        ("DPO", PAIRS, {"model": "whole"}),
    ],
)
def test_the_command_that_the_recorder_prints(llama_folder, capsys, kind, rows, arguments):
    """Rows are collected along the run, so the rate is too small to change their losses."""
    trainer = train(llama_folder, kind, rows, record=True, learning_rate=1e-7, **arguments)
    assert "gradattr trace --follow" in capsys.readouterr().err
    write_rows("rows.jsonl", rows)
    write_rows("prompts.jsonl", [{"prompt": "ab?"}, {"prompt": "cd?"}])
    judge = ["--prompts", "prompts.jsonl", "--judge-pattern", "[a-m]", "--max-new-tokens", "12"]
    main(["trace", "--follow", "run", "--data", "rows.jsonl", *judge, "--proj-dim", "64", "--out", "work"])
    output = capsys.readouterr().out
    np.testing.assert_allclose(traced_losses(), trainer_losses(trainer), atol=1e-3)
    # The run's start, which holds the continued adapter, answers as its end does.
    after, before = re.findall(r"\d+%", output.splitlines()[0])
    assert after == before
    main(printed(output, "evaluate"))
