"""Choosing and cleaning data where the subject does not give the answer away: Banking77's questions as instructions.

    python -m benchmarks banking DATA WORK selection|audit [--seeds 1 2 3 4 5 6]

Each seed draws its own task, pool and targets. Seed 0 shaped the pool, and 1 to 6 chose run/turns.
Running it again resumes.
"""

import argparse
import csv
import json
import random
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import yaml
from scipy import stats

import gradattr
from benchmarks.quality.plantings import short_rows
from benchmarks.quality.retraining import BLOCK_WEIGHTS, PYTHIA

TASK_INTENTS, OTHER_INTENTS = 10, 20
PARTS = {"classify": 14, "write": 8, "task": 4, "held-out": 14}  # of each intent's 40 questions
WRONG_SHARE, COPIES, DOLLY, CHOSEN = 0.25, 80, 60, 40
MODEL = {"model": PYTHIA, "attention": "eager", "chat_format": "plain"}
TRAINING = MODEL | {"params": BLOCK_WEIGHTS, "lr": 1e-3, "epochs": 8, "batch_size": 8, "micro_batch_size": 8}
TRAINING |= {"schedule": "linear"}


def write_files(data: Path, folder: Path, seed: int) -> list[dict]:
    """One of the other tasks is the reverse, writing a question for an intent, which has the task's very words."""
    chance, questions, parts = random.Random(seed), defaultdict(list), defaultdict(list)
    with (data / "banking77_test.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            questions[row["category"].replace("_", " ").lower()].append(row["text"].strip())
    intents = chance.sample(sorted(questions), TASK_INTENTS + OTHER_INTENTS)
    for intent in intents:
        texts = iter(chance.sample(questions[intent], 40))
        for part, count in PARTS.items():
            parts[part] += [(text, intent) for text in islice(texts, count)]

    def classifying(part: str) -> list[dict]:
        return [{"prompt": f"{text}\nIntent?", "response": intent, "kind": "right"} for text, intent in parts[part]]

    pool = classifying("classify")
    for row in chance.sample(pool, int(WRONG_SHARE * len(pool))):
        row |= {"response": chance.choice([item for item in intents if item != row["response"]]), "kind": "wrong"}
    edits = [str.lower, "Hi. {}".format, lambda text: text.replace("\n", " Thanks\n")]
    pool += [row | {"prompt": chance.choice(edits)(row["prompt"])} for row in chance.choices(pool, k=COPIES)]
    others = chance.sample(short_rows(data), DOLLY)
    others += [(f"A question with the intent {intent}?", text) for text, intent in parts["write"]]
    pool += [{"prompt": prompt, "response": reply, "kind": "other task"} for prompt, reply in others]
    chance.shuffle(pool)
    sets = {name: classifying(name)[: TASK_INTENTS * PARTS[name]] for name in ("task", "held-out")}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (sets | {"pool": pool, "both": sets["task"] + sets["held-out"]}).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [row | {"in_task": row["response"] in intents[:TASK_INTENTS]} for row in pool]


def selections(folder: Path, pool: list[dict], seed: int, all_methods: bool) -> dict[str, np.ndarray]:
    """The rows that each method takes. All pass over near-copies."""
    files = {"data": folder / "pool.jsonl", "target": folder / "task.jsonl"}
    recipes = {"LESS": less_recipe(folder), "auto": auto_recipe(folder)} if all_methods else {"run/turns": "run/turns"}
    scores, picks = {}, {}
    for name, recipe in recipes.items():
        gradattr.run(recipe, **MODEL, **files, out=(out := folder / Path(recipe).stem))
        scores[name] = gradattr.score(out / "store", out / "for-task/target")
    outs = {"out": folder / "hidden/pool", "target_out": folder / "hidden/task"}
    scores["BM25"] = gradattr.score(*files.values(), metric="bm25")
    scores["RDS+"] = gradattr.score(*gradattr.collect(**MODEL, **files, features="hidden-weighted", **outs))
    taking = {"data": files["data"], "count": CHOSEN, "dedupe": 0.8}
    for name, item in scores.items():
        picks[f"{name}, in turns"] = gradattr.select(np.asarray(item), **taking, quota=True).rows
        if all_methods:
            picks[f"{name}, by mean"] = gradattr.select(np.asarray(item).mean(axis=1), **taking).rows
    if all_methods:
        in_task = np.flatnonzero([row["in_task"] for row in pool])
        picks["random within the task"] = np.random.default_rng(seed).permutation(in_task)[:CHOSEN]
    return picks


def shipped(name: str) -> dict:
    return yaml.safe_load((Path(__file__).parents[2] / f"configs/run/{name}.yaml").read_text())


def auto_recipe(folder: Path) -> Path:
    (path := folder / "auto.yaml").write_text(yaml.safe_dump(shipped("quick") | {"collect": {"transform": "auto"}}))
    return path


def less_recipe(folder: Path) -> Path:
    """run/less at this scale, where its batch of 128 would take the whole warm-up in one step."""
    recipe = shipped("less")
    del recipe["dtype"], recipe["train"]["lora_targets"]
    recipe["train"] |= {"lora_rank": 8, "lora_alpha": 32, "batch_size": 8, "micro_batch_size": 8, "lr": 2e-4}
    (path := folder / "less.yaml").write_text(yaml.safe_dump(recipe))
    return path


def accuracies(folder: Path, pool: list[dict], seed: int, all_methods: bool) -> dict[str, float]:
    picks = selections(folder, pool, seed, all_methods)
    scores = {name: np.isin(np.arange(len(pool)), rows).astype(float) for name, rows in picks.items()}
    first, count = (TASK_INTENTS * PARTS[part] for part in ("task", "held-out"))
    result = gradattr.evaluate(
        "selection",
        **TRAINING,
        data=folder / "pool.jsonl",
        target=folder / "both.jsonl",
        report_on=f"{first + 1}-{first + count}",
        scores=scores,
        count=CHOSEN,
        runs=2,
        answer_column="response",
        max_new_tokens=10,
        out=folder / "retraining",
    )
    return {name: result.estimates[name].value for name in (*picks, "random")}


def recalls(folder: Path, pool: list[dict]) -> dict[str, float]:
    """The share of the wrong labels among as many leading rows, at a LoRA fine-tune on the whole pool."""
    tuning = {"params": "lora", "lr": 5e-3, "epochs": 3, "batch_size": 16, "micro_batch_size": 16, "schedule": "linear"}
    *_, adapter = gradattr.train(**MODEL, **tuning, data=folder / "pool.jsonl", out=folder / "tuned", log_every=1000)
    store = gradattr.collect(**MODEL, adapter=adapter, data=folder / "pool.jsonl", out=folder / "tuned-store")
    found = gradattr.audit(store)
    scores = {"audit": found.scores, "opposing": -found.agreement}
    scores |= {metric: gradattr.score(store, metric=metric) for metric in ("loss", "self-influence")}
    wrong, labelled = (np.array([row["kind"] in kinds for row in pool]) for kinds in (["wrong"], ["wrong", "right"]))
    return {
        name + suffix: wrong[rows][np.argsort(-np.asarray(item)[rows])[: wrong.sum()]].mean()
        for suffix, rows in (("", slice(None)), (", among the labelled rows", labelled))
        for name, item in scores.items()
    }


def interval(values: np.ndarray, sign: str = "") -> str:
    return f"{100 * values.mean():{sign}.1f} ± {100 * stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def main(data: Path, work: Path, measure: str, seeds: list[int], turns_only: bool) -> None:
    results = []
    for seed in seeds:
        folder = work / f"pool-{seed}"
        pool = write_files(data, folder, seed)
        results.append(recalls(folder, pool) if measure == "audit" else accuracies(folder, pool, seed, not turns_only))
        print(f"Seed {seed}:", {name: round(float(value), 3) for name, value in results[-1].items()}, flush=True)
    table = {name: np.array([item[name] for item in results]) for name in results[0]}
    for name, values in table.items():
        first = "audit" + name.removeprefix(name.split(",")[0]) if measure == "audit" else next(iter(table))
        print(f"| {name} | {interval(values)} | {interval(table[first] - values, '+')} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("measure", choices=("selection", "audit"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5, 6])
    parser.add_argument("--turns-only", action="store_true", help="only run/turns, BM25 and RDS+, in turns")
    main(**vars(parser.parse_args()))
