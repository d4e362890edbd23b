"""LDS of every tool on the pythia-14m ground truth. Each recipe's scores are kept, so a rerun resumes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from lds import BLOCK_WEIGHTS, SETTINGS
from turns import BENCHMARKS, environment, failure

import gradattr

CHOOSE_ON, REPORT_ON = "1-30", SETTINGS["pythia"]["report_on"]
OURS = "gradattr, the preset"
RECIPES = {
    OURS: ("gradattr", "preset"),
    "bergson, TrackStar": ("bergson", "trackstar"),
    "bergson, TrackStar with Adam's moments": ("bergson", "trackstar_adam"),
    "bergson, Kronecker factors": ("bergson", "factored"),
    "bergson, one dense matrix, Adam's moments": ("bergson", "dense_adam"),
    "dattri-llm, `logra`": ("dattri", "factored"),
    "dattri-llm, `dense`": ("dattri", "dense"),
    "TRAK's projector": ("trak", "trak_and_less"),
}


def _truth(data: Path, work: Path) -> Path:
    truth = work / "pythia/truth"
    if len(list(truth.glob("subset-*.npz"))) < SETTINGS["pythia"]["runs"]:
        subprocess.run([sys.executable, BENCHMARKS / "lds.py", data, work, "pythia"], check=True, stdout=sys.stderr)
    return truth


def _scores(python: Path, tool: str, recipe: str, work: Path, seed: int) -> dict[str, np.ndarray]:
    out = work / f"peers/lds-seed{seed}/{tool}-{recipe}"
    file, log = out.with_suffix(".npz"), out.with_suffix(".log")
    if not file.exists():
        print(f"Scoring with {out.name}", file=sys.stderr, flush=True)
        out.parent.mkdir(parents=True, exist_ok=True)
        job = {"tool": tool, "recipe": recipe, "folder": str(work / "pythia"), "pattern": BLOCK_WEIGHTS}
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


def measure(data: Path, work: Path, pythons: dict[str, Path], seed: int) -> list[dict]:
    truth = _truth(data, work)
    results, chosen = [], {}
    for name, (tool, recipe) in RECIPES.items():
        if tool not in pythons:
            continue
        scores = _scores(pythons[tool], tool, recipe, work, seed)
        tried = gradattr.evaluate("lds", out=truth, scores=scores, report_on=CHOOSE_ON).estimates
        values = {setting: tried[setting].value for setting in scores}
        # TRAK and LESS share a projector, but each gets a row.
        for method in ("TRAK", "LESS") if tool == "trak" else ("",):
            own = {setting: value for setting, value in values.items() if setting.startswith(method)}
            best, label = max(own, key=own.__getitem__), method or name
            chosen[label] = scores[best]
            results.append({"method": label, "setting": best.removeprefix(f"{method}, "), "on_choosing_targets": own})
    evaluation = gradattr.evaluate("lds", out=truth, scores=chosen, report_on=REPORT_ON)
    for result in results:
        result["lds"] = list(evaluation.estimates[result["method"]])
        if OURS in chosen and result["method"] != OURS:
            result["preset_minus"] = list(evaluation.difference(OURS, result["method"]))
    return results


def table(results: list[dict]) -> str:
    lines = ["| Method | Setting chosen (of how many) | LDS | The preset minus it, paired |", "|---|---|---|---|"]
    for result in results:
        value, _, high = result["lds"]
        lead = "{:+.3f} ({:.3f} to {:.3f})".format(*result["preset_minus"]) if "preset_minus" in result else ""
        setting = f"{result['setting']} ({len(result['on_choosing_targets'])})"
        lines.append(f"| {result['method']} | {setting} | {value:.3f} ± {high - value:.3f} | {lead} |")
    if leads := [result["preset_minus"] for result in results if "preset_minus" in result]:
        least, surely = min(lead[0] for lead in leads), all(lead[1] > 0 for lead in leads)
        verdict = "met" if surely else "met, but within the noise" if least > 0 else "missed"
        lines += ["", f"LDS above every peer's: {verdict} ({least:+.3f} over the best)."]
    return "\n".join(lines)
