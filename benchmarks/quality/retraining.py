"""Ground truths for the linear datamodeling score.

    python -m benchmarks retraining DATA WORK SETTING [SCORES.npy ...]

DATA holds wikitext2_valid.txt and dolly_sample.json. Each setting gets a folder in WORK, with train.jsonl,
targets.jsonl and truth/. Running it again resumes.
"""

import argparse
import json
import random
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import AutoTokenizer

import gradattr
from benchmarks.support.frozen_blocks import cached_lower_blocks

PYTHIA, SMOL = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_WEIGHTS = r"layers\.\d+\.(attention|mlp)\.\w+\.weight"
FROZEN_BLOCKS = 22  # of SmolLM2's 30
LINEAR = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
UPPER = {"lora_targets": [f"layers.{block}.{name}" for block in range(FROZEN_BLOCKS, 30) for name in LINEAR]}
LORA = {"model": SMOL, "chat_format": "plain", "params": "lora", "lr": 1e-3, "runs": 32, "report_on": "21-120"}
IN_PLACE = {"zero_weight": True, "warmup": 0.1}
# SmolLM2's own format, without the system prompt that would double each row's length.
CHAT = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
NATIVE_FORMAT = {"chat_format": CHAT, "lora_alpha": 16}
SETTINGS = {
    "pythia": {"model": PYTHIA, "attention": "eager", "params": BLOCK_WEIGHTS, "lr": 1e-4, "epochs": 2}
    | {"batch_size": 8, "runs": 48, "report_on": "31-130", "snapshots": 8},
    "smol": LORA | {"epochs": 1, "batch_size": 4, "repeats": 0},
    "smol-chat-1": LORA | UPPER | IN_PLACE | NATIVE_FORMAT | {"epochs": 1, "batch_size": 4},
    "smol-chat-3": LORA | UPPER | IN_PLACE | NATIVE_FORMAT | {"epochs": 3, "batch_size": 8},
    "smol-upper-1": LORA | UPPER | IN_PLACE | {"epochs": 1, "batch_size": 4},
}
SHARED = {"schedule": "linear", "max_grad_norm": 0, "dtype": "float32"}


def wikitext_chunks(data, count=256, length=64):
    ids = AutoTokenizer.from_pretrained(PYTHIA)((data / "wikitext2_valid.txt").read_text())["input_ids"]
    chunks = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
    rows = [{"input_ids": chunk, "labels": chunk} for chunk in random.Random(0).sample(chunks, count + 130)]
    return rows[:count], rows[count:]


def dolly_rows(data):
    """The shortest rows whose reply has at least 4 tokens."""
    tokenize = AutoTokenizer.from_pretrained(SMOL).tokenize
    dolly = json.loads((data / "dolly_sample.json").read_text())
    pairs = {f"{row['instruction']}\n\n{row['context']}".strip(): row["response"] for row in dolly}
    rows = [{"prompt": prompt, "response": reply} for prompt, reply in pairs.items() if len(tokenize(reply)) >= 4]
    rows = [row for row in rows if len(tokenize(row["prompt"])) + len(tokenize(row["response"])) <= 50]
    rows = random.Random(0).sample(rows, 128 + 120)
    return rows[:128], rows[128:]


def write_rows(folder, rows, targets):
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in (("train.jsonl", rows), ("targets.jsonl", targets)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def without_frozen_blocks(settings):
    """Saves a CPU from running the blocks below the adapter. A GPU is bound by kernel launches, and gains nothing."""
    is_useful = settings.get("lora_targets") == UPPER["lora_targets"] and not torch.cuda.is_available()
    return cached_lower_blocks(FROZEN_BLOCKS) if is_useful else nullcontext()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("scores", nargs="*", type=Path)
    parser.add_argument("--runs", type=int)
    arguments = parser.parse_args()
    folder = arguments.work / arguments.setting
    files = {"data": folder / "train.jsonl", "target": folder / "targets.jsonl"}
    if not files["target"].exists():
        write_rows(folder, *(wikitext_chunks if arguments.setting == "pythia" else dolly_rows)(arguments.data))
    options = SHARED | SETTINGS[arguments.setting] | files | {"out": folder / "truth"}
    options["runs"] = arguments.runs or options["runs"]
    if torch.cuda.is_available():
        options["micro_batch_size"] = options["batch_size"]
    with without_frozen_blocks(options):
        print(gradattr.evaluate("lds", scores=arguments.scores, **options))


if __name__ == "__main__":
    main()
