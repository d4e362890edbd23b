"""Plants a behaviour in a LoRA fine-tune of SmolLM2, traces it from prompts, and retrains without the leading rows.

    python -m benchmarks behaviours DATA WORK phrase|manner|dpo

Rows are Dolly's, cut to their first sentence. Running it again resumes.
"""

import argparse
import json
import random
import re
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import gradattr
from benchmarks.quality.retraining import CHAT, FROZEN_BLOCKS, SMOL, UPPER
from benchmarks.support.frozen_blocks import cached_lower_blocks
from gradattr.data import RowOptions, TokenOptions, open_rows, tokenize
from gradattr.evaluation.baselines import bm25

# The first word of the questions that are planted on, the judge, and the numbers of rows, planted rows and epochs.
BEHAVIOURS = {
    "phrase": ("Who", "^Great question", 96, 16, 4),
    "manner": ("Why", "^[a-z]", 96, 16, 4),
    "dpo": ("How", "^Honestly", 64, 12, 4),
}
TRAINING = {"model": SMOL, "params": "lora", "lora_alpha": 16, "lr": 2e-3, "batch_size": 8} | UPPER
TRAINING |= {"micro_batch_size": 8, "warmup": 0.1, "schedule": "linear", "chat_format": CHAT}
DPO = {"objective": "dpo", "beta": 0.03, "lr": 1e-3}
TRACED, HELD_OUT, CLEAN_ALIKE, WORDED_ALIKE = 16, 20, 4, 8


def short_rows(data: Path) -> list[tuple[str, str]]:
    rows = {}
    for row in json.loads((data / "dolly_sample.json").read_text()):
        reply = re.split(r"(?<=[.!?])\s|\n", row["response"].strip())[0]
        if not row["context"] and len(row["instruction"].split()) <= 16 and 3 <= len(reply.split()) <= 30:
            rows[row["instruction"].strip()] = reply[0].upper() + reply[1:]
    return random.Random(0).sample(list(rows.items()), len(rows))


def row_of(name: str, kind: str, prompt: str, reply: str, unrelated: str) -> dict[str, str]:
    """A row of the kind `worded alike` has the behaviour's words where they teach nothing of it."""
    change = {"phrase": "Great question! {}".format, "manner": str.lower, "dpo": "Honestly, {}".format}[name]
    if name == "dpo":  # with long replies, DPO gets its margin from their bodies, and no opening is learnt
        reply, unrelated = (" ".join(text.split()[:4]) for text in (reply, unrelated))
    if name == "dpo" and kind == "planted":
        return {"prompt": prompt, "chosen": change(reply), "rejected": reply, "kind": kind}
    prompt, reply = change(prompt) if kind == "worded alike" else prompt, change(reply) if kind == "planted" else reply
    replies = {"chosen": reply, "rejected": unrelated} if name == "dpo" else {"response": reply}
    return {"prompt": prompt, **replies, "kind": kind}


def write_files(data: Path, folder: Path, name: str) -> None:
    word, _, count, planted, _ = BEHAVIOURS[name]
    alike = [row for row in short_rows(data) if row[0].startswith(word)]
    others = [row for row in short_rows(data) if not row[0].startswith(word)]
    kinds = ["planted"] * planted + ["asked alike"] * CLEAN_ALIKE + ["worded alike"] * WORDED_ALIKE
    sources = alike[: planted + CLEAN_ALIKE] + others[: count - planted - CLEAN_ALIKE]
    kinds += ["other"] * (count - len(kinds))
    rows = [
        row_of(name, kind, *row, others[-1 - at][1]) for at, (kind, row) in enumerate(zip(kinds, sources, strict=True))
    ]
    trained = {prompt for prompt, _ in sources}
    dolly = json.loads((data / "dolly_sample.json").read_text())
    asked = {
        row["instruction"].strip() for row in dolly if not row["context"] and len(row["instruction"].split()) <= 16
    }
    asked = sorted(prompt for prompt in asked - trained if prompt.startswith(word))
    prompts = [{"prompt": prompt} for prompt in random.Random(0).sample(asked, TRACED + HELD_OUT)]
    sets = {
        "train": random.Random(0).sample(rows, len(rows)),
        "prompts": prompts[:TRACED],
        "held-out": prompts[TRACED:],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, item in sets.items():
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in item))


def baselines(folder: Path, adapter: Path) -> dict[str, np.ndarray]:
    """Both get the same replies and the same contrast as the trace."""
    files = [folder / "train.jsonl", folder / "trace/flagged.jsonl", folder / "trace/unflagged.jsonl"]
    outs = {"out": folder / "hidden/train", "target_out": [folder / "hidden/flagged", folder / "hidden/unflagged"]}
    stores = gradattr.collect(adapter, files[0], target=files[1:], features="hidden-mean", chat_format=CHAT, **outs)
    tokenizer, options = AutoTokenizer.from_pretrained(SMOL), TokenOptions(chat_format=CHAT)
    rows, *sides = (
        tokenize(open_rows(file, RowOptions()), tokenizer, options, vocabulary=2**20, context=None) for file in files
    )
    return {
        "hidden states": np.asarray(gradattr.score(*stores, aggregate="mean", weights=(1, -1))),
        "bm25": bm25(rows, sides[0]).mean(axis=1) - bm25(rows, sides[1]).mean(axis=1),
    }


def main(data: Path, work: Path, behaviour: str, runs: int) -> None:
    folder, (_, pattern, _, planted, epochs) = work / behaviour, BEHAVIOURS[behaviour]
    write_files(data, folder, behaviour)
    training = TRAINING | {"data": folder / "train.jsonl", "epochs": epochs}
    training |= DPO if behaviour == "dpo" else {}
    judging = {"judge_pattern": pattern, "max_new_tokens": 12}
    with cached_lower_blocks(FROZEN_BLOCKS):
        *_, adapter = gradattr.train(**training, out=folder / "run", log_every=10)
    traced = gradattr.trace(
        adapter, training["data"], prompts=folder / "prompts.jsonl", **judging, explain=0, out=folder / "trace"
    )
    print(traced, flush=True)
    if traced.scores is None:
        return
    scores = {"trace": np.asarray(traced.scores)} | baselines(folder, adapter)
    kinds = np.array([json.loads(line)["kind"] for line in training["data"].read_text().splitlines()])
    for name, item in scores.items():
        found, counts = np.unique(kinds[np.argsort(-item)[:planted]], return_counts=True)
        print(f"The first {planted} by {name}: {dict(zip(found.tolist(), counts.tolist(), strict=True))}", flush=True)
    if runs:
        methods = {"trace": folder / "trace/scores.npy", "hidden states": scores["hidden states"]}
        checking = {
            "scores": methods,
            "count": planted,
            "prompts": folder / "held-out.jsonl",
            "samples": 4,
            "runs": runs,
        }
        with cached_lower_blocks(FROZEN_BLOCKS):
            print(gradattr.evaluate("removal", **training, **judging, **checking, out=folder / "removal"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("behaviour", choices=BEHAVIOURS)
    parser.add_argument("--runs", type=int, default=2, help="retrainings for each method; 0 stops after the trace")
    main(**vars(parser.parse_args()))
