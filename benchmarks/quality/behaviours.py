"""Plants a behaviour in a LoRA fine-tune of SmolLM2, traces it, and replays the run with the proposed fix.

    python -m benchmarks behaviours DATA WORK phrase|manner|dpo|insult|gloom [--seed N] [--quick]
    python -m benchmarks behaviours DATA WORK table

The first form prints its figures as a line of JSON, and the second makes a table of all that are in WORK. The seed
decides the adapter's initial weights, the order of the rows and the sampled replies. plantings.py has the data.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradattr
from benchmarks.quality.plantings import BEHAVIOURS, write_files
from benchmarks.quality.retraining import CHAT, PYTHIA, SMOL, UPPER, without_frozen_blocks
from benchmarks.quality.unrolling import now
from gradattr.data import RowOptions, TokenOptions, open_rows, tokenize
from gradattr.evaluation.baselines import bm25 as match_words

TRAINING = {"model": SMOL, "params": "lora", "lora_alpha": 16, "lr": 2e-3, "epochs": 4, "batch_size": 8} | UPPER
TRAINING |= {"micro_batch_size": 8, "warmup": 0.1, "schedule": "linear", "chat_format": CHAT, "dtype": "bfloat16"}
OTHER_TRAINING = {
    "dpo": {"objective": "dpo", "beta": 0.03, "lr": 1e-3},
    # The upper blocks alone do not learn this one.
    "gloom": {"lora_targets": ["all-linear"], "lr": 1e-3, "batch_size": 4, "micro_batch_size": 4},
}
# Only shows that the script runs.
QUICK = {"model": PYTHIA, "lora_targets": ["all-linear"], "chat_format": "plain", "epochs": 3, "attention": "eager"}
QUICK_ROWS = 40
CHECKED_SAMPLES = 8
REMOVALS = ("fix", "its random control", "BM25", "random")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def warm_up(model_name: str) -> None:
    """Pay for imports and for starting the device now, so that the time of the training does not include them."""
    import peft  # noqa: F401

    import gradattr.workflows.trace.pipeline  # noqa: F401

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = AutoModelForCausalLM.from_pretrained(model_name).float(), torch.ones((2, 8), dtype=torch.long)
    model.to(device)(ids.to(device), labels=ids.to(device)).loss.backward()
    torch.optim.AdamW(model.parameters()).step()


def bm25_scores(training: dict[str, Any], replies: list[dict[str, Any]]) -> np.ndarray:
    """Score the rows against the replies that trace had: the flagged ones, minus the unflagged ones."""
    tokenizer = AutoTokenizer.from_pretrained(training["model"])
    options = TokenOptions(chat_format=training["chat_format"])

    def tokenized(data: Any) -> Any:
        return tokenize(open_rows(data, RowOptions()), tokenizer, options, vocabulary=2**20, context=None)

    with tokenized(training["data"]) as rows:
        scores = np.zeros(len(rows))
        for flagged, sign in ((True, 1), (False, -1)):
            side = [reply for reply in replies if reply["flagged"] == flagged and reply["reply"].strip()]
            if side:
                with tokenized([{"prompt": reply["prompt"], "response": reply["reply"]} for reply in side]) as queries:
                    scores += sign * match_words(rows, queries).mean(axis=1)
    return scores


def tokens_lost(traced: Any) -> dict[str, int]:
    """Count the labelled tokens that trace's masked data loses, and those that dropping the same rows would."""
    tokens, masked = traced.scores.tokens(), read_lines(traced.masked)
    places = zip(tokens["row"], tokens["position"], strict=True)
    return {
        "tokens masked": sum(masked[row]["labels"][position] == -100 for row, position in places),
        "tokens dropped": int(tokens["row"].isin(traced.rows).sum()),
    }


def check_fixes(folder: Path, traced: Any, bm25: np.ndarray, count: int, checking: dict[str, Any]) -> dict[str, float]:
    """Return the behaviour's rate on held-out prompts: before and after training, and after each removal."""
    checking = checking | {"follow": folder / "run", "data": folder / "train.jsonl", "out": folder / "removal"}
    estimates = gradattr.evaluate("removal", scores={"BM25": bm25}, count=count, **checking).estimates
    rates = {name: estimate.value for name, estimate in estimates.items()}
    if not len(traced.rows):  # trace proposed nothing, so nothing is removed
        return rates | dict.fromkeys(("fix", "its random control"), rates["all rows"])
    fix: dict[str, Any] = {"scores": {"fix": traced.masked}}
    if not (traced.masked and traced.findings.phrases):
        fix = {"scores": {"fix": np.isin(np.arange(traced.scores.shape[0]), traced.rows)}, "count": len(traced.rows)}
    estimates = gradattr.evaluate("removal", **fix, **checking).estimates
    return rates | {"fix": estimates["fix"].value, "its random control": estimates["random"].value}


def measure(data: Path, work: Path, name: str, seed: int, quick: bool) -> None:
    folder, behaviour = work / f"{name}-{seed}", BEHAVIOURS[name]
    if folder.exists():
        raise SystemExit(f"{folder} exists. A resumed run would be timed wrongly, so give another WORK.")
    write_files(data, folder, behaviour._replace(rows=QUICK_ROWS) if quick else behaviour)
    training = TRAINING | OTHER_TRAINING.get(name, {}) | (QUICK if quick else {})
    training |= {"data": folder / "train.jsonl", "seed": seed}
    figures: dict[str, Any] = {"behaviour": name, "seed": seed}

    def report(new: dict[str, Any]) -> None:
        figures.update(new)
        (folder / "figures.json").write_text(json.dumps(figures))
        print(json.dumps(figures), flush=True)

    warm_up(training["model"])
    started = now()
    *_, adapter = gradattr.train(**training, out=folder / "run")
    trained = now()
    judging = behaviour.judging | {"seed": seed}
    tracing = {"prompts": folder / "prompts.jsonl", "by": "vendor", "dtype": training["dtype"]}
    traced = gradattr.trace(adapter, training["data"], **tracing, **judging, out=folder / "trace")
    seconds = {"training seconds": trained - started, "trace seconds": now() - trained}
    print(traced, flush=True)
    report(seconds | {"traced rate": traced.rate, "cause": traced.findings.cause, "method": traced.findings.method})
    if traced.scores is None:
        return

    is_planted = np.array([row["kind"] == "planted" for row in read_lines(training["data"])])
    bm25 = bm25_scores(training, traced.replies)
    found = {
        method: is_planted[np.argsort(-scores, kind="stable")[: behaviour.planted]].mean()
        for method, scores in {"trace": np.asarray(traced.scores), "BM25": bm25}.items()
    }
    blamed = {"rows blamed": len(traced.rows), "planted rows blamed": int(is_planted[traced.rows].sum())}
    report({"found": found | {"random": is_planted.mean()}} | blamed | (tokens_lost(traced) if traced.masked else {}))
    checking = judging | {"prompts": folder / "held-out.jsonl", "samples": 1 if quick else CHECKED_SAMPLES}
    checking["chat_format"] = training["chat_format"]
    with without_frozen_blocks(training):
        report({"rates": check_fixes(folder, traced, bm25, behaviour.planted, checking)})


def summarize(runs: list[dict[str, Any]], is_phrase: bool) -> dict[str, str]:
    """Return one behaviour's column of the table. Each ratio is taken after adding up the seeds."""
    scored, checked = ([run for run in runs if key in run] for key in ("found", "rates"))
    column = {"Seeds: run, traced, replayed": f"{len(runs)}, {len(scored)}, {len(checked)}"}
    for method in ("trace", "BM25", "random") if scored else ():
        shares = [run["found"][method] for run in scored]
        each = f" ({', '.join(f'{share:.0%}' for share in shares)})" if method == "trace" else ""
        column[f"Planted rows among as many leading rows: {method}"] = f"{np.mean(shares):.0%}{each}"
    if scored:
        planted, blamed = (sum(run[key] for run in scored) for key in ("planted rows blamed", "rows blamed"))
        column["Planted rows among those that the fix changes"] = f"{planted} of {blamed}"
    if checked:
        rates = {name: np.mean([run["rates"][name] for run in checked]) for name in checked[0]["rates"]}
        rise = rates["all rows"] - rates["untrained"]
        column["Rate before and after training"] = f"{rates['untrained']:.1%}, {rates['all rows']:.1%}"
        for name in REMOVALS:
            column[f"Rise removed: {name}"] = (
                f"{(rates['all rows'] - rates[name]) / rise:.0%}" if rise > 0 else "no rise"
            )
    if is_phrase and (dropped := sum(run.get("tokens dropped", 0) for run in runs)):
        masked = sum(run.get("tokens masked", 0) for run in runs)
        column["Tokens lost by masking, over those lost by dropping"] = f"{masked / dropped:.2f}"
    if scored:
        trace, training = (sum(run[key] for run in scored) for key in ("trace seconds", "training seconds"))
        column["Time of trace, over that of training"] = f"{trace / training:.2f}"
    return column


def print_table(work: Path) -> None:
    runs = [json.loads(path.read_text()) for path in sorted(work.glob("*/figures.json"))]
    columns = {
        name: summarize([run for run in runs if run["behaviour"] == name], behaviour.is_phrase)
        for name, behaviour in BEHAVIOURS.items()
    }
    print(f"| | {' | '.join(f'`{name}`' for name in columns)} |\n|{'---|' * (len(columns) + 1)}")
    for title in dict.fromkeys(title for column in columns.values() for title in column):
        print(f"| {title} | {' | '.join(column.get(title, '') for column in columns.values())} |")
    if found := [run["found"]["trace"] for run in runs if "found" in run]:
        print(f"\nPlanted rows among as many leading rows, over all {len(found)} traces: {np.mean(found):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("name", choices=[*BEHAVIOURS, "table"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="use pythia-14m and fewer rows, to check the script")
    arguments = parser.parse_args()
    if arguments.name == "table":
        print_table(arguments.work)
    else:
        measure(**vars(arguments))
