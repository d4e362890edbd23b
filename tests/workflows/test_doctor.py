"""`gradattr doctor`, and the script that runs it beside all else that needs a GPU."""

import os
import re
import subprocess
import sys

import pytest

import gradattr
from gradattr.cli import main
from projectors import fold
from tests.gradients.seams import keep_doctors_checks, wrong_fused_products, wrong_norm_gradient
from tests.launch import ROOT
from tests.tiny import save_tiny


def test_the_gpu_script_runs_offline_on_a_cpu(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--cpu", "--out", "report.md"]
    # Beside other tests, threads that spin while they wait for each other make it many times slower.
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report + done.stderr
    assert re.search(r"^transformers +5\.", report, re.MULTILINE) and "All checks passed" in report
    assert len(re.findall(r"(float32|bfloat16|float16) +ok ", report)) == 3 * 7  # precisions and paths
    figures = re.findall(r"^\| (All|LoRA) \| .* \| ([\d.]+) \| [\d.]+ \| \d+% \| [\d.]+ \|$", report, re.MULTILINE)
    assert len(figures) == 6 and figures[0] == ("All", "1.00") and re.search(r"\d+ skipped", report)


def wrong_lookup(monkeypatch):
    monkeypatch.setattr(fold.Fold, "bucket", lambda self, coordinates: coordinates % self.width)


@pytest.mark.parametrize("fault", [wrong_norm_gradient, wrong_lookup, wrong_fused_products])
def test_a_mismatch_fails(monkeypatch, capsys, fault):
    keep_doctors_checks(monkeypatch, "fused Llama")
    fault(monkeypatch)
    with pytest.raises(SystemExit) as stop:
        main(["doctor"])
    printed = capsys.readouterr()
    assert stop.value.code == 2 and re.search("fused Llama +float32 +FAILED", printed.out)
    assert "failed, such as fused Llama in float32" in printed.err


@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("llama", {"params": "lora"}, "batched, with the fused Llama backward"),
        ("mixtral", {}, "own blocks and the rule for fused experts in 2 layers and a copy for each row of 2"),
    ],
)
def test_a_models_path_memory_and_speed(tmp_path, monkeypatch, capsys, family, options, path):
    keep_doctors_checks(monkeypatch)
    monkeypatch.chdir(tmp_path)
    gradattr.doctor(save_tiny(tmp_path / "model", family), row_tokens=20, batch_tokens=60, **options)
    printed = capsys.readouterr().out
    assert path in printed and re.search(r"memory +[\d.]+ [MG]B at the peak, with [\d.]+ kB of weights", printed)
    assert re.search(r"speed +[\d,.]+ rows a second, for rows of 20 tokens", printed)
    assert [entry.name for entry in tmp_path.iterdir()] == ["model"]


def test_options_of_a_model_need_one():
    with pytest.raises(gradattr.GradattrError, match="dtype=.*model="):
        gradattr.doctor(dtype="bfloat16")
