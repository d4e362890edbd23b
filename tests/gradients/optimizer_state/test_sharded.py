"""State saved by the real engines on two ranks. The launch itself compares it with each live optimizer."""

import shutil
import sys
from pathlib import Path

import pytest

from gradattr import GradattrError
from gradattr.gradients.optimizer_state import load_moments
from tests.gradients.optimizer_state.cases import assert_same, llama, stepped, trained, with_lora
from tests.launch import launch

ENGINES = ("fsdp2-bin", "fsdp2-dcp", "zero1", "zero2", "zero3")
CASES = [f"{engine}-{kind}" for engine in ENGINES for kind in ("full", "lora")]
CASES += ["fsdp1-bin-full", "fsdp1-dcp-full", "zero2-round-robin", "zero2-aligned", "zero3-sub-groups"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    launch(Path(__file__).with_name("ranks.py"), folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_sharded_state_is_that_of_one_process(case, saved):
    model = with_lora(llama()) if "lora" in case else llama()
    expected = load_moments(stepped(model), model, list(trained(model)))
    assert_same(saved / case, model.requires_grad_(False), expected, tolerance=1e-4)


@pytest.mark.parametrize("case, pattern", [("zero3-full", "*/*rank_1*optim*"), ("fsdp2-dcp-full", "*/__1_0.distcp")])
def test_one_file_stands_for_its_checkpoint_and_a_missing_one_is_noticed(case, pattern, saved, tmp_path):
    (file,) = shutil.copytree(saved / case, tmp_path / case).glob(pattern)
    assert load_moments(file, llama(), ["model.norm.weight"])["model.norm.weight"].step == 2
    file.unlink()
    with pytest.raises(GradattrError, match=r"optim_states\.pt|__1_0\.distcp"):
        load_moments(tmp_path / case, llama(), ["model.norm.weight"])


def test_several_zero_checkpoints_in_one_folder_are_ambiguous(saved, tmp_path):
    for tag in ("global_step2", "global_step4"):
        shutil.copytree(saved / "zero2-full" / "global_step2", tmp_path / tag)
    with pytest.raises(GradattrError, match="global_step2.*global_step4"):
        load_moments(tmp_path, llama(), ["model.norm.weight"])


def test_zero_shards_are_read_without_deepspeed(saved, monkeypatch):
    for name in {"deepspeed", *(name for name in sys.modules if name.startswith("deepspeed."))}:
        monkeypatch.setitem(sys.modules, name, None)  # makes the import fail
    for stage in (1, 2, 3):
        assert load_moments(saved / f"zero{stage}-full", llama(), ["model.norm.weight"])["model.norm.weight"].step == 2
