"""`gradattr doctor`, and the script that runs it beside all else that needs a GPU."""

import os
import re
import subprocess
import sys

import pytest

import gradattr
from gradattr.cli import main
from gradattr.gradients.fused_llama import block
from gradattr.workflows.doctor import checks
from projectors import fold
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


def keep_doctors_checks(monkeypatch, *names):
    """`doctor` has no option to leave checks out, and all of them take seconds."""
    monkeypatch.setattr(checks, "_CASES", {name: checks._CASES[name] for name in names})


def wrong_norm_gradient(monkeypatch):
    """Imitate a faulty device in a way that the collector's self-check does not see."""
    summed = block.BlockCapture.summed
    monkeypatch.setattr(block.BlockCapture, "summed", lambda self, layer, key, x: summed(self, layer, key, 2 * x))


def wrong_fused_products(monkeypatch):
    """Imitate a fault that the self-check sees, so that the fused Llama backward is not used."""
    monkeypatch.setattr(block, "add_product", lambda total, x, weight: total.zero_())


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
    assert re.search("fused Llama.*float32", printed.err)


@pytest.mark.parametrize(
    ("family", "options", "path"),
    [
        ("llama", {"params": "lora"}, "batched.*fused Llama"),
        ("mixtral", {}, "batched.*experts in 2 layers.* 2 small"),
    ],
)
def test_a_models_path_memory_and_speed(tmp_path, monkeypatch, capsys, family, options, path):
    keep_doctors_checks(monkeypatch)
    monkeypatch.chdir(tmp_path)
    gradattr.doctor(save_tiny(tmp_path / "model", family), row_tokens=20, batch_tokens=60, **options)
    printed = capsys.readouterr().out
    assert re.search(path, printed) and re.search(r"memory +[\d.]+ [MG]B.* [\d.]+ kB", printed)
    assert re.search(r"speed +[\d,.]+ rows.* 20 tokens", printed)
    assert [entry.name for entry in tmp_path.iterdir()] == ["model"]


def test_options_of_a_model_need_one():
    with pytest.raises(gradattr.GradattrError, match="dtype=.*model="):
        gradattr.doctor(dtype="bfloat16")
