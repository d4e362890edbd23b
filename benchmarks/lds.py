"""Ground truths for the linear datamodeling score, and a selection to train on.

    python benchmarks/lds.py DATA WORK pythia|smol|selection [SCORES.npy ...]

DATA holds wikitext2_valid.txt, dolly_sample.json, gsm8k_train.jsonl, gsm8k_test.jsonl and mbpp.jsonl. Each setting
gets a folder in WORK, with train.jsonl, targets.jsonl and truth/. Running it again resumes.
"""

import argparse
import json
import random
from pathlib import Path

from transformers import AutoTokenizer

import gradattr

PYTHIA, SMOL = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_WEIGHTS = r"layers\.\d+\.(attention|mlp)\.\w+\.weight"
SETTINGS = {
    "pythia": {"model": PYTHIA, "attention": "eager", "params": BLOCK_WEIGHTS, "lr": 1e-4, "epochs": 2}
    | {"batch_size": 8, "runs": 48, "report_on": "31-130"},
    "smol": {"model": SMOL, "chat_format": "plain", "params": "lora", "lr": 1e-3, "epochs": 1}
    | {"batch_size": 4, "micro_batch_size": 2, "runs": 32, "report_on": "21-120"},
}
SHARED = {"schedule": "linear", "max_grad_norm": 0}


def wikitext_chunks(data):
    ids = AutoTokenizer.from_pretrained(PYTHIA)((data / "wikitext2_valid.txt").read_text())["input_ids"]
    chunks = [ids[start : start + 64] for start in range(0, len(ids) - 63, 64)]
    rows = [{"input_ids": chunk, "labels": chunk} for chunk in random.Random(0).sample(chunks, 256 + 130)]
    return rows[:256], rows[256:]


def dolly_rows(data):
    """The shortest rows whose reply has at least 4 tokens."""
    tokenize = AutoTokenizer.from_pretrained(SMOL).tokenize
    dolly = json.loads((data / "dolly_sample.json").read_text())
    pairs = {f"{row['instruction']}\n\n{row['context']}".strip(): row["response"] for row in dolly}
    rows = [{"prompt": prompt, "response": reply} for prompt, reply in pairs.items() if len(tokenize(reply)) >= 4]
    rows = [row for row in rows if len(tokenize(row["prompt"])) + len(tokenize(row["response"])) <= 50]
    rows = random.Random(0).sample(rows, 128 + 120)
    return rows[:128], rows[128:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("scores", nargs="*")
    parser.add_argument("--runs", type=int)
    arguments = parser.parse_args()
    folder = arguments.work / arguments.setting
    files = {"data": folder / "train.jsonl", "target": folder / "targets.jsonl"}
    if not files["target"].exists():
        folder.mkdir(parents=True, exist_ok=True)
        sets = {"pythia": wikitext_chunks, "smol": dolly_rows}[arguments.setting](arguments.data)
        for path, rows in zip(files.values(), sets, strict=True):
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = SHARED | SETTINGS[arguments.setting] | files | {"out": folder / "truth"}
    options["runs"] = arguments.runs or options["runs"]
    print(gradattr.evaluate("lds", scores=arguments.scores or None, **options))


if __name__ == "__main__":
    main()
