"""Recorded runs of the real trainers, and what a replay of them must give."""

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

import gradattr
from gradattr.config.model import ModelOptions
from gradattr.models import load_model, named_weights
from gradattr.training.record.training_run import open_run
from gradattr.training.replay import recorded_loading, replay
from tests.tiny import tiny_tokenizer, token_rows

ROWS, TARGETS = token_rows(13), token_rows(4, seed=1)
WORDS = ["ab", "cde", "f", "ghij", "kl", "mno", "pq", "rstuv", "w", "xyz"]
TEXTS = [{"prompt": f"{word}?", "completion": f" {word[::-1]} {at}"} for at, word in enumerate(WORDS)]
PAIRS = [{"prompt": f"{word}?", "chosen": f" {word}", "rejected": f" no {at}"} for at, word in enumerate(WORDS)]
ARGUMENTS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
ARGUMENTS |= {"learning_rate": 0.01, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
ARGUMENTS |= {"disable_tqdm": True, "gradient_checkpointing": False}


def padded(rows):
    ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }


def load(folder, lora=True, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj", "up_proj"], **settings)) if lora else model


def train(model, out, rows=ROWS, given=None, kind=transformers.Trainer, **settings):
    """With 13 rows, an epoch ends in a step of one batch of one row."""
    arguments = transformers.TrainingArguments(output_dir=str(out), **ARGUMENTS | settings)
    given = {"callbacks": [], "processing_class": tiny_tokenizer()} | (given or {})
    given["callbacks"] = [*given["callbacks"], gradattr.Recorder(1)]
    kind(model, arguments, padded, rows, **given).train()
    return model


def train_with_trl(name, model, out, rows, given=None, **settings):
    import trl
    from datasets import Dataset

    arguments = getattr(trl, f"{name}Config")(output_dir=str(out), **ARGUMENTS | settings)
    given = {"processing_class": tiny_tokenizer(), "callbacks": [gradattr.Recorder(1)]} | (given or {})
    getattr(trl, f"{name}Trainer")(model, args=arguments, train_dataset=Dataset.from_list(rows), **given).train()
    return model


def change_of(model, record):
    """How far the trained weights are from the run's start, as one vector."""
    start, end = named_weights(load_model(recorded_loading(record, record.start, ModelOptions()))), named_weights(model)
    return np.concatenate([(end[name] - start[name]).detach().float().numpy().ravel() for name in record.trainable])


def replay_error(place, masks=None, like=None):
    """The distance of a replay from the final weights of the run, or of the run `like`, over that run's change."""
    run = open_run(place)
    final = load_model(recorded_loading(run.record, open_run(like or place).final, ModelOptions()))
    wanted = change_of(final, run.record)
    found = change_of(replay(run.record, run.step, masks or {}, ModelOptions()), run.record)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
