"""LDS of every tool on a ground truth of `retraining`. Each recipe's scores are kept, so a rerun resumes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import gradattr
from benchmarks.quality import lds as methods
from benchmarks.quality.retraining import SETTINGS
from benchmarks.support.interleaving import environment, failure
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.data import open_rows, tokenize

OURS = "gradattr, --transform auto"
RECIPES = {
    "bergson, TrackStar": ("bergson", "trackstar"),
    "bergson, TrackStar with Adam's moments": ("bergson", "trackstar_adam"),
    "bergson, EK-FAC, unprojected": ("bergson", "ekfac"),
    "bergson, Kronecker factors": ("bergson", "factored"),
    "bergson, one dense matrix, Adam's moments": ("bergson", "dense_adam"),
    "dattri-llm, `logra`": ("dattri", "factored"),
    "dattri-llm, `dense`": ("dattri", "dense"),
    "TRAK's projector": ("trak", "trak_and_less"),
}


def _truth(data: Path, work: Path, setting: str) -> Path:
    """The peers get its rows as tokens."""
    folder, options = work / setting, SETTINGS[setting]
    if len(list(folder.glob("truth/subset-*[0-9].npz"))) < options["runs"]:
        subprocess.run(
            [sys.executable, "-m", "benchmarks", "retraining", data, work, setting],
            check=True,
            stdout=sys.stderr,
            env=environment(),
        )
    tokenizer, tokens = (
        AutoTokenizer.from_pretrained(options["model"]),
        TokenOptions(chat_format=options.get("chat_format", "auto")),
    )
    for name in ("train", "targets"):
        rows = open_rows(folder / f"{name}.jsonl", RowOptions())
        with tokenize(rows, tokenizer, tokens, vocabulary=2**20, context=None) as examples:
            found = (examples.sequences(row)[0] for row in range(len(examples)))
            lines = [json.dumps({"input_ids": item.ids.tolist(), "labels": item.labels.tolist()}) for item in found]
        (folder / f"{name}.tokens.jsonl").write_text("\n".join(lines) + "\n")
    return folder / "truth"


def scores_of(python: Path, tool: str, recipe: str, folder: Path, pattern: str, seed: int) -> dict[str, np.ndarray]:
    out = folder / f"peers-seed{seed}/{tool}-{recipe}"
    file, log = out.with_suffix(".npz"), out.with_suffix(".log")
    if not file.exists():
        print(f"Scoring with {out.name}", file=sys.stderr, flush=True)
        out.parent.mkdir(parents=True, exist_ok=True)
        job = {"tool": tool, "recipe": recipe, "folder": str(folder), "pattern": pattern}
        command = [
            python,
            Path(__file__).with_name("worker.py"),
            "score",
            json.dumps(job | {"seed": seed, "out": str(out)}),
        ]
        with log.open("w") as output:
            if code := subprocess.run(command, env=environment(), stdout=output, stderr=output).returncode:
                raise failure(log, code)
    return dict(np.load(file))


def measure(
    data: Path, work: Path, setting: str, pythons: dict[str, Path], recipes: list[str] | None, seed: int
) -> list[dict]:
    truth, params, report_on = _truth(data, work, setting), SETTINGS[setting]["params"], SETTINGS[setting]["report_on"]
    pattern, ours = (r"lora_[AB]\.", "follow") if params == "lora" else (params, "kfac")
    results, chosen = [], {}
    for name, (tool, recipe) in {OURS: ("gradattr", ours), **RECIPES}.items():
        if tool == "gradattr":
            scores = methods.scores_of(truth.parent, SETTINGS[setting], recipe)
        elif tool in pythons and recipe in (recipes or [recipe]):
            scores = scores_of(pythons[tool], tool, recipe, truth.parent, pattern, seed)
        else:
            continue
        tried = gradattr.evaluate(
            "lds", out=truth, scores=scores, report_on=methods.choosing_targets(setting)
        ).estimates
        values = {item: tried[item].value for item in scores}
        # TRAK and LESS share a projector, but each gets a row.
        for method in ("TRAK", "LESS") if tool == "trak" else ("",):
            item = {key: value for key, value in values.items() if key.startswith(method)}
            best, label = max(item, key=item.__getitem__), method or name
            chosen[label] = scores[best]
            results.append({"method": label, "setting": best.removeprefix(f"{method}, "), "on_choosing_targets": item})
    evaluation = gradattr.evaluate("lds", out=truth, scores=chosen, report_on=report_on)
    for result in results:
        result["lds"] = list(evaluation.estimates[result["method"]])
        if OURS in chosen and result["method"] != OURS:
            result["ours_minus"] = list(evaluation.difference(OURS, result["method"]))
    return results


def table(results: list[dict]) -> str:
    lines = ["| Method | Setting chosen (of how many) | LDS | gradattr minus it, paired |", "|---|---|---|---|"]
    for result in results:
        value, _, high = result["lds"]
        lead = "{:+.3f} ({:.3f} to {:.3f})".format(*result["ours_minus"]) if "ours_minus" in result else ""
        setting = f"{result['setting']} ({len(result['on_choosing_targets'])})"
        lines.append(f"| {result['method']} | {setting} | {value:.3f} ± {high - value:.3f} | {lead} |")
    return "\n".join(lines)
