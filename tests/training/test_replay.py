"""A replay gives the weights that the run's own trainer gave, or would give with those labels masked."""

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import gradattr
from gradattr import GradattrError
from gradattr.config.model import ModelOptions
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import open_run
from gradattr.training.replay import SequenceAddress, replay
from tests.evaluation.recorded import PAIRS, ROWS, TEXTS, load, replay_error, train, train_with_trl
from tests.launch import ROOT
from tests.tiny import token_rows

ROUNDING = 1e-4
LOOP = {"data": ROWS, "batch_size": 4, "epochs": 2, "lr": 0.01, "warmup": 2, "snapshots": 1}


class StopEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.1, "warmup_steps": 0.3, "lr_scheduler_type": "cosine", "max_grad_norm": 0.3},
        {"optim": "adafactor", "lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2, "lora": False},
        {"optim": "sgd", "lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}, "learning_rate": 0.5},
        {"optim": "rmsprop", "label_smoothing_factor": 0.1, "gradient_checkpointing": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "mode": "max"}}
        | {"eval_strategy": "steps", "eval_steps": 1, "label_names": ["labels"], "given": {"eval_dataset": ROWS[:2]}},
        {"given": {"callbacks": [StopEarly()]}, "bf16": True},
    ],
    ids=["adamw", "adafactor", "sgd", "rmsprop", "plateau", "stopped early"],
)
def test_trainer(llama_folder, tmp_path, settings):
    settings = dict(settings)
    train(load(llama_folder, settings.pop("lora", True)), tmp_path, **settings)
    assert replay_error(tmp_path) < ROUNDING


def test_dropout_masks_are_those_of_the_run(llama_folder, tmp_path):
    """The data loader and the evaluations also draw random numbers, which a replay does not."""
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "given": {"eval_dataset": ROWS[:2]}}
    train(load(llama_folder, lora_dropout=0.3), tmp_path, neftune_noise_alpha=5, **evaluating)
    assert replay_error(tmp_path) < ROUNDING


def test_a_run_from_an_adapter_with_its_own_embeddings(llama_folder, tmp_path):
    model = load(llama_folder)
    model.get_input_embeddings().weight.data *= 2
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    gradattr.train(adapter=tmp_path / "adapter", out=tmp_path / "run", **LOOP)
    assert replay_error(tmp_path / "run") < ROUNDING


def test_an_adapter_in_half_precision(llama_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama_folder, dtype=torch.bfloat16)
    train(get_peft_model(base, LoraConfig(target_modules=["v_proj"]), autocast_adapter_dtype=False), tmp_path)
    assert replay_error(tmp_path) < ROUNDING


def test_a_version_1_record_is_refused():
    (folder, *_) = sorted((ROOT / "tests").rglob("gradattr-record"))
    with pytest.raises(GradattrError, match="version 1"):
        replay(RunRecord(folder.parent), 1, {}, ModelOptions())


def test_an_optimizer_object_is_rebuilt_unless_its_class_is_the_users(llama_folder, tmp_path):
    class HomeMade(torch.optim.SGD):
        pass

    for kind in (torch.optim.SGD, HomeMade):
        model = load(llama_folder)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = kind([{"params": weights[::2], "lr": 0.1}, {"params": weights[1::2]}], lr=0.5, momentum=0.8)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        train(model, tmp_path / kind.__name__, given={"optimizers": (optimizer, schedule)})
    assert replay_error(tmp_path / "SGD") < ROUNDING
    with pytest.raises(GradattrError, match="HomeMade"):
        replay_error(tmp_path / "HomeMade")


def test_a_loss_of_the_users_own_is_refused(llama_folder, tmp_path):
    def squared(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    train(load(llama_folder), tmp_path, given={"compute_loss_func": squared}, max_steps=1)
    with pytest.raises(GradattrError, match="--follow"):
        replay_error(tmp_path)


@pytest.mark.parametrize(
    ("name", "lora", "settings"),
    [
        ("SFT", True, {"packing": True, "max_length": 24, "gradient_accumulation_steps": 2}),
        ("SFT", False, {"packing": True, "packing_strategy": "wrapped", "max_length": 16, "loss_type": "dft"}),
        ("DPO", True, {"loss_type": ["ipo", "sft"], "use_weighting": True, "beta": 0.3}),
        ("DPO", False, {}),
        ("DPO", True, {"precompute_ref_log_probs": True}),
    ],
)
def test_trl(llama_folder, tmp_path, name, lora, settings):
    pytest.importorskip("trl")
    model = load(llama_folder, lora, init_lora_weights=False)
    train_with_trl(name, model, tmp_path, TEXTS if name == "SFT" else PAIRS, **settings)
    assert replay_error(tmp_path) < ROUNDING


@pytest.mark.parametrize(
    "settings",
    [
        {"params": "lora", "lora_dropout": 0.2, "lora_lr": 0.02, "modules_to_save": "norm"},
        {"params": "full", "weight_decay": 0.1, "data": [row | {"w": 1 + index % 3} for index, row in enumerate(ROWS)]}
        | {"weight_column": "w"},
        {"params": "lora", "objective": "dpo", "data": PAIRS},
    ],
    ids=["lora", "full", "dpo"],
)
def test_gradattr_train(llama_folder, tmp_path, settings):
    first, _ = gradattr.train(model=llama_folder, out=tmp_path, **LOOP | settings)
    assert replay_error(tmp_path) < ROUNDING
    assert replay_error(first) < ROUNDING


@pytest.mark.parametrize("engine", ["Trainer", "gradattr"])
def test_masked_tokens_give_the_training_on_data_without_those_labels(llama_folder, tmp_path, engine):
    def run(out, rows):
        if engine == "Trainer":
            train(load(llama_folder), out, rows)
        else:
            gradattr.train(model=llama_folder, out=out, params="lora", **LOOP | {"data": rows})

    def chosen(labels):
        """Every second labelled token."""
        return (np.flatnonzero(np.array(labels[1:]) != -100) + 1)[1::2]

    def edited(row):
        labels = np.array(row["labels"])
        labels[chosen(labels)] = -100
        return row | {"labels": labels.tolist()}

    run(tmp_path / "all", ROWS)
    run(tmp_path / "edited", list(map(edited, ROWS)))
    recorded = open_run(tmp_path / "all")
    masks = {
        SequenceAddress(step.number, index): chosen(example.sequences[0].labels)
        for step in recorded.record.steps(recorded.step)
        for index, example in enumerate(step.examples)
    }
    assert replay_error(tmp_path / "all", masks, like=tmp_path / "edited") < ROUNDING
    assert replay_error(tmp_path / "all", masks) > 0.1


def test_the_run_that_lds_records_has_its_real_steps(llama_folder, tmp_path):
    options = {"model": llama_folder, "data": token_rows(12), "target": token_rows(4, seed=1), "params": "lora"}
    options |= {"lr": 0.01, "epochs": 2, "batch_size": 5}
    gradattr.evaluate("lds", **options, runs=2, repeats=0, snapshots=2, out=tmp_path)
    run = open_run(tmp_path)
    weights = [[example.weight for example in step.examples] for step in run.record.steps(run.step)]
    assert weights == [[pytest.approx(1 / size)] * size for size in (5, 5, 2) * 2]
    assert len(run.record.snapshots()) == 2 and replay_error(tmp_path) < ROUNDING
