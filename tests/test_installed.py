"""The main job on the real model, from a wheel, outside the checkout."""

import json
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradattr
from gradattr.data import SAMPLE_TARGET, SAMPLE_TRAIN
from tests.exact import assert_rows_equal, exact_rows, whole_rows
from tests.launch import ROOT

pytestmark = pytest.mark.real_model


def test_the_two_commands_work_as_typed_from_a_wheel(tmp_path):
    def run(*command, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    packed = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in packed if "dist-info" not in name} == {"gradattr", "projectors"}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    (folder := tmp_path / "empty").mkdir()
    there = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    program = tmp_path / "site/bin/gradattr"

    assert "bundled sample" in run(program, "collect", "--proj-dim", "8192", **there).stderr
    listing = run(program, "score", "train.npy", "target.npy", **there).stdout
    train, targets = ([json.loads(line) for line in path.open()] for path in (SAMPLE_TRAIN, SAMPLE_TARGET))
    assert np.load(folder / "train.npy").shape == (len(train), 8192)
    assert gradattr.open_store(folder / "train.npy").header.data["sources"][0]["path"].startswith(str(tmp_path))
    for target, section in zip(targets, re.split(r"\nTarget \d+", listing)[1:], strict=True):
        top = [train[int(row)] for row in re.findall(r"  row (\d+)", section)[:3]]
        assert {row["topic"] for row in top} == {target["topic"]}
        assert top[0]["messages"][0]["content"][:20] in section

    find = "from gradattr.config.recipes import find_recipe; print(find_recipe('collect/less'))"
    assert run(sys.executable, "-c", find, **there).stdout.startswith(str(tmp_path / "site"))


@pytest.mark.parametrize(
    ("name", "params", "tolerance"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", r"embed|norm|layers\.(0|29)\.", 1e-4),
        ("EleutherAI/pythia-14m", ".", 5e-3),  # float32 holds its attention logits, near 70,000, only to 0.008
    ],
)
def test_real_models_match_autograd(tmp_path, capsys, name, params, tolerance):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    texts = [f"The sky is blue.{tokenizer.eos_token} Why?", "Light scatters off the air, and short waves scatter most."]
    texts += ["Rain falls when droplets grow too heavy to float in a cloud, so they drop."]
    rows = [{"input_ids": tokenizer(text)["input_ids"]} for text in texts]
    ours = whole_rows(tmp_path, model, rows, params=params)
    notes = capsys.readouterr().err
    assert "Plain autograd" not in notes and ("fused kernel" in notes) == ("pythia" in name)
    # In float32, plain autograd on pythia is itself 12% off for the second row, and 42% for the third.
    chosen = [parameter for key, parameter in model.double().named_parameters() if re.search(params, key)]
    assert_rows_equal(ours, exact_rows(model, rows, chosen), tolerance)
