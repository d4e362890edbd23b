"""Every parallel mode, on two ranks of its real engine, against one process."""

import json
from pathlib import Path

import pytest
import torch

from gradattr import GradattrError
from gradattr.gradients.optimizer_state import load_moments
from gradattr.models import named_weights, select_parameters
from gradattr.training.record.run_record import RunRecord
from tests.gradients.optimizer_state.cases import assert_same, with_lora
from tests.launch import launch
from tests.models.support import multimodal_model
from tests.tiny import save_tiny, tiny_model
from tests.training.runs import OVERFLOWING, ROWS, assert_agree, loaded, logged, train, weights

MODES = {
    "ddp": {"parallel": "ddp"},
    "fsdp": {"parallel": "fsdp"},
    "tp": {"parallel": "tp"},
    "zero1": {"parallel": "zero", "deepspeed": "deepspeed/zero1.json"},
    "zero2": {"parallel": "zero", "deepspeed": "deepspeed/zero2.json"},
    "zero3": {"parallel": "zero"},
    "offload": {"parallel": "zero", "deepspeed": "deepspeed/zero3-offload.json"},
}
SHARDED = ("fsdp", "tp", "zero3")
# Cases take the three steps of one epoch. Those that are resumed go on into the next, from a checkpoint half way.
RESUMABLE = {"steps": 4, "save_every": 2}
KINDS = {
    "full": RESUMABLE,
    "lora": {
        "params": "lora",
        "lora_targets": "all-linear",
        "lora_lr": 3e-3,
        "modules_to_save": "norm",
        "save_every": 2,
    },
    "recomputed": {"activation_checkpointing": True, "from_scratch": True},
    "dropout": {"residual_dropout": 0.2, "lora_dropout": 0.1, "params": "lora"} | RESUMABLE,
    "bfloat16": {"dtype": "bfloat16", "params": "lora", "lr": 1e-3} | RESUMABLE,
    "float16": {"dtype": "float16"} | OVERFLOWING,
    "nf4": {"params": "lora", "quantize": "nf4", "optimizer": "adamw-8bit"},
    "qwen3": {"model": "qwen3"},
    "olmo2": {"model": "olmo2"},
    "gpt_neox": {"model": "gpt_neox"},
    "gpt2": {"model": "gpt2"},
    "odd": {"model": "odd"},
    "saved_in_half": {"model": "half"},
    "tower": {"model": "tower"},
    "slow_disk": {"steps": 2, "save_every": 1},
    "dora": {"adapter": "dora"},
    "7b": {"config": "train/llama2-7b-zero3", "epochs": 2, "warmup": 1},
    "long": {"config": "train/llama2-7b-long-context", "steps": 6, "warmup": 1, "lora_lr": 1e-2},
    "fp8": {"fp8": True, "micro_batch_size": 1} | RESUMABLE,  # a layer's scale depends on its micro-batch
    "fp8_lora": {"fp8": True, "micro_batch_size": 1, "params": "lora", "activation_checkpointing": True},
    "fp8_long": {"config": "train/llama2-7b-fp8-long-context", "steps": 6, "warmup": 1, "compile": False},
    "misspelt": {"deepspeed": "misspelt.json"},
    "diverging": {"lr": 1e30, "epochs": 2, "save_every": 99},
}
AGREEING = [f"{mode}-{kind}" for mode in ("ddp", *SHARDED) for kind in ("full", "lora")]
AGREEING += [f"{mode}-{kind}" for mode in SHARDED for kind in ("recomputed", "saved_in_half")]
AGREEING += ["zero1-full", "zero2-full", "zero2-lora", "zero2-saved_in_half", "offload-full"]
AGREEING += ["ddp-nf4", "ddp-tower", "tp-qwen3", "tp-olmo2", "tp-gpt_neox", "fsdp-odd", "zero3-odd", "fsdp-dora"]
AGREEING += ["zero3-slow_disk", "fsdp-slow_disk"]
HALF = ["ddp-float16", "fsdp-float16", "tp-bfloat16", "zero3-bfloat16"]  # DeepSpeed allows float16 on few CPUs
FP8 = ["fsdp-fp8", "fsdp-fp8_lora"]
RESUMED = ["fsdp-fp8", "fsdp-full", "fsdp-dropout", "tp-dropout", "zero2-full", "zero3-bfloat16"]
RECIPES = ["zero3-7b", "fsdp-long", "fsdp-fp8_long"]
STOPPED = ["tp-lora", "zero3-full"]
LEANER = ["zero2-full"]
REFUSED = {"tp-gpt2": "--parallel", "tp-odd": "2 ranks", "tp-dora": "LoRA"}
REFUSED["zero3-misspelt"] = "overlap_com"
REFUSED |= {f"{mode}-diverging": "lr" for mode in ("fsdp", "zero2", "zero3")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    save_tiny(folder / "llama", tie_word_embeddings=True, attention_bias=True)
    save_tiny(folder / "odd", intermediate_size=45)
    tiny_model("gemma2", hidden_size=24).to(torch.bfloat16).save_pretrained(folder / "half")
    multimodal_model("gemma3").save_pretrained(folder / "tower")
    for family in ("qwen3", "olmo2", "gpt_neox", "gpt2"):
        save_tiny(folder / family, family)
    with_lora(tiny_model(tie_word_embeddings=True, attention_bias=True), use_dora=True).save_pretrained(folder / "dora")
    (folder / "misspelt.json").write_text('{"zero_optimization": {"stage": 3, "overlap_com": true}}')
    names = [*AGREEING, *HALF, *FP8, *RESUMED, *REFUSED, *RECIPES]
    names += [f"{case}-resumed" for case in RESUMED] + [f"{case}-stopped" for case in STOPPED]
    names += [f"{case}-leaner" for case in LEANER]
    cases = {name: MODES[name.split("-")[0]] | options_of(name, folder) for name in names}
    (folder / "cases.json").write_text(json.dumps(cases))
    launch(Path(__file__).with_name("ranks.py"), folder)
    assert {path.stem: path.read_text() for path in folder.glob("*.refusal") if path.stem not in REFUSED} == {}
    return folder


def options_of(case, folder):
    options = {"model": "llama", "epochs": 1} | KINDS[case.split("-")[1]]
    return {
        key: str(folder / value) if key in ("model", "adapter", "deepspeed") else value
        for key, value in options.items()
    }


def alone(case, folder):
    out = folder / f"alone-{case.split('-')[1]}"
    if not out.exists():
        train(out=out, **options_of(case, folder))
    return out


@pytest.mark.parametrize("case", AGREEING)
def test_losses_weights_and_moments_agree_with_one_process(case, folder):
    expected = alone(case, folder)
    assert_agree(folder / case, expected, 5e-5)
    model = loaded(folder / case / "last")
    names = list(select_parameters(model, "lora") if hasattr(model, "peft_config") else named_weights(model))
    # A key's bias has no effect on attention, so where RoPE spares it, its gradient is rounding error.
    names = [name for name in names if not name.endswith("k_proj.bias")]
    assert_same(folder / case / "last", model, load_moments(expected / "last", model, names), tolerance=1e-3)


@pytest.mark.parametrize("case", [*HALF, *FP8])
def test_mixed_precision_agrees_with_one_process(case, folder):
    expected = alone(case, folder)
    for key in ("loss", "grad_norm", "holdout_loss"):
        assert logged(folder / case, key) == pytest.approx(logged(expected, key), rel=0.05), key
    torch.testing.assert_close(
        weights(folder / case / "last"), weights(expected / "last"), rtol=0, atol=5e-3, check_dtype=False
    )


@pytest.mark.parametrize("case", ["zero2-lora", "zero3-lora"])
def test_the_record_keeps_each_weights_learning_rate_under_zero(case, folder):
    rates = RunRecord(folder / case).index["relative_rates"]
    assert rates == pytest.approx(RunRecord(alone(case, folder)).index["relative_rates"])
    assert sorted(set(rates.values())) == pytest.approx([0.3, 1])


def test_sharded_modes_hold_only_their_share(folder):
    sizes = {name: tensor.nbytes for name, tensor in weights(folder / "ddp-full/last").items()}
    total = sum(sizes.values())
    held = {mode: max(logged(folder / f"{mode}-full", "weight_memory")) for mode in ("ddp", *SHARDED)}
    assert held["ddp"] == total
    assert held["fsdp"] == pytest.approx(total / 2, rel=0.01)
    # ZeRO-3 also keeps vectors whole, and tensor parallelism all but the layers inside blocks.
    assert total / 2 <= held["zero3"] < 0.53 * total
    split = sum(size for name, size in sizes.items() if "_proj" in name and not name.endswith("o_proj.bias"))
    assert held["tp"] == total - split / 2


@pytest.mark.parametrize("case", RESUMED)
def test_a_resumed_run_equals_an_unbroken_one(case, folder):
    resumed, unbroken = (logged(folder / name, "seconds") for name in (f"{case}-resumed", case))
    assert resumed[:2] == unbroken[:2] and resumed[2:] != unbroken[2:]  # only the later steps were taken again
    assert_agree(folder / f"{case}-resumed", folder / case, 1e-6)


@pytest.mark.parametrize("case", LEANER)
def test_a_run_resumes_with_smaller_micro_batches_and_activation_checkpointing(case, folder):
    assert_agree(folder / f"{case}-leaner", folder / case, 5e-5)


@pytest.mark.parametrize("case", STOPPED)
def test_one_process_resumes_any_mode_but_zero(case, folder):
    out = folder / f"{case}-stopped"
    if case.startswith("zero"):
        with pytest.raises(GradattrError, match='"ranks": 2, "stage": 3'):
            train(out=out, **options_of(case, folder))
    else:
        train(out=out, **options_of(case, folder))
        assert_agree(out, alone(case, folder), 5e-5)


@pytest.mark.parametrize("case", RECIPES)
def test_the_recipes_for_several_ranks_train_a_tiny_model(case, folder):
    assert logged(folder / case, "step") == [1, 2, 3, 4, 5, 6]
    assert logged(folder / case, "loss")[4] < logged(folder / case, "loss")[0]


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_is_refused(case, folder):
    assert REFUSED[case] in (folder / f"{case}.refusal").read_text()
    assert not list(folder.glob(f"{case}/checkpoint-*"))


def test_the_command_under_torchrun_replicates_and_speaks_once(llama_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    flags = ["--model", llama_folder, "--data", tmp_path / "rows.jsonl", "--out", tmp_path / "run", "--batch-size", 7]
    output = launch("-m", "gradattr", "train", *flags).stdout
    assert output.count("on 2 ranks (ddp, cpu)") == output.count("step 2/2") == 1
    assert (tmp_path / "run/checkpoint-2/model.safetensors").is_file()
