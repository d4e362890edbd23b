"""What the Recorder writes is enough to repeat the run, leaks nothing, and belongs to one run alone."""

import copy
import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, PeftModel
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer, TrainerCallback

import gradattr
from gradattr import GradattrError
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.training_run import numbered_checkpoints, open_run
from tests.exact import with_lora
from tests.tiny import tiny_model, tiny_tokenizer, token_rows
from tests.training.record.recording import assert_record_explains, padded, recorded_trainer, settings

ROWS = token_rows(7)
RUN = Path("run")
WORDS = ["".join(np.random.default_rng(seed).choice(list("abcdefgh"), 3 + seed % 11)) for seed in range(18)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def adapted(llama_folder):
    return lambda **options: with_lora(AutoModelForCausalLM.from_pretrained(llama_folder), **options)


def with_block_mask(rows):
    """All rows on one line, which only a four-dimensional mask keeps apart."""
    batch = {key: torch.cat([padded([row])[key] for row in rows], 1) for key in ("input_ids", "labels")}
    visible = torch.block_diag(*(torch.ones(len(row["labels"]), len(row["labels"])).tril() for row in rows))
    return batch | {"attention_mask": (1 - visible[None, None]) * torch.finfo(torch.float32).min}


class MeanOfBatch(Trainer):
    """Ignores num_items_in_batch, as many subclasses do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), labels[:, 1:])


class Logging(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class Squared(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs).square()


CASES = {
    "plain": {},
    "accumulation with a short last step": {"gradient_accumulation_steps": 3},
    "left padding": {"collator": partial(padded, left=True)},
    "no mask": {"collator": partial(padded, mask=False)},
    "flattened": {"collator": DataCollatorWithFlattening()},
    "block mask": {"collator": with_block_mask},
    "mean of each batch": {"kind": MeanOfBatch, "gradient_accumulation_steps": 2},
    "subclass": {"kind": Logging, "gradient_accumulation_steps": 2},
    "checkpoints": {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_the_record_explains_the_trainers_weights(adapted, case):
    start = adapted()
    recorded_trainer(model := copy.deepcopy(start), ROWS, RUN, **CASES[case]).train()
    assert RunRecord(RUN).loss["kind"] == "cross_entropy"
    assert_record_explains(start, model, RUN)
    assert min(step.clip for step in RunRecord(RUN).steps(100)) < 1


def test_a_whole_model_that_takes_no_loss_arguments(llama_folder):
    start = AutoModelForCausalLM.from_pretrained(llama_folder)
    start.model.layers[0].requires_grad_(False)
    trainer = recorded_trainer(model := copy.deepcopy(start), ROWS, RUN, gradient_accumulation_steps=2)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    assert_record_explains(start, model, RUN)
    record = RunRecord(RUN)
    assert not any("layers.0." in name for name in record.trainable)
    for folder, expected in ((record.start, start), (open_run(RUN).final, model)):
        saved = AutoModelForCausalLM.from_pretrained(folder)
        assert all(map(torch.equal, saved.parameters(), expected.parameters()))


def test_the_end_token_keeps_its_loss_when_it_is_also_the_padding(adapted):
    rows = [{"input_ids": [5, 6, 7, 8][:n] + [2], "labels": [5, 6, 7, 8][:n] + [2]} for n in (2, 3, 4)]
    start = adapted()
    collator = lambda rows: (batch := padded(rows)) | {"attention_mask": batch["input_ids"] != 2}  # noqa: E731
    recorded_trainer(model := copy.deepcopy(start), rows, RUN, collator=collator).train()
    assert_record_explains(start, model, RUN)


@pytest.mark.parametrize("strategy", [None, "bfd", "bfd_split", "wrapped"])
def test_trl_packing(adapted, strategy):
    trl, start = pytest.importorskip("trl"), adapted()
    rows = pytest.importorskip("datasets").Dataset.from_list(
        [{"prompt": a, "completion": b * 3} for a, b in zip(WORDS, WORDS[9:], strict=False)]
    )
    packing = {"packing": True, "packing_strategy": strategy} if strategy else {}
    config = trl.SFTConfig(**settings(RUN, max_length=40, gradient_accumulation_steps=2, **packing))
    trainer = trl.SFTTrainer(copy.deepcopy(start), config, None, rows, processing_class=tiny_tokenizer())
    trainer.add_callback(gradattr.Recorder(2))
    trainer.train()
    assert_record_explains(start, trainer.model, RUN)


@pytest.mark.parametrize("reference", ["adapter off", "continued adapter", "whole model", "another model"])
def test_dpo_keeps_its_reference(llama_folder, adapted, reference):
    trl, base = pytest.importorskip("trl"), AutoModelForCausalLM.from_pretrained(llama_folder)
    rows = pytest.importorskip("datasets").Dataset.from_list(
        [{"prompt": WORDS[n], "chosen": WORDS[n + 5], "rejected": WORDS[n + 9]} for n in range(5)]
    )
    given = {
        "adapter off": {"peft_config": LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)},
        "another model": {"ref_model": tiny_model(seed=5)},
    }.get(reference, {})
    model = adapted() if reference == "continued adapter" else copy.deepcopy(base)
    config = trl.DPOConfig(**settings(RUN, beta=0.3, gradient_accumulation_steps=2))
    trainer = trl.DPOTrainer(model, args=config, train_dataset=rows, processing_class=tiny_tokenizer(), **given)
    trainer.add_callback(gradattr.Recorder(2))
    trainer.train()

    def load(folder):
        if (folder / "adapter_config.json").exists():
            return PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True)
        return AutoModelForCausalLM.from_pretrained(folder)

    record = RunRecord(RUN)
    assert (record.reference is None) == (reference == "adapter off")
    assert_record_explains(load(record.start), trainer.model, RUN, load(record.reference) if record.reference else base)


def test_a_loss_of_the_users_own_is_not_taken_for_cross_entropy(adapted):
    recorded_trainer(adapted(), ROWS, RUN, kind=Squared).train()
    assert RunRecord(RUN).loss["kind"] == "unknown"


def test_train_records_row_weights_and_clipping(llama_folder):
    rows = [row | {"weight": 1 + number % 3} for number, row in enumerate(ROWS)]
    options = {"params": "lora", "batch_size": 3, "max_grad_norm": 0.01, "weight_column": "weight"}
    gradattr.train(model=llama_folder, data=rows, out=RUN, **options)
    metrics = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
    for step, logged in zip(RunRecord(RUN).steps(3), metrics, strict=True):
        assert step.clip == pytest.approx(0.01 / logged["grad_norm"], rel=1e-3)
        for example in step.examples:
            (row,) = (row for row in rows if row["input_ids"] == example.sequences[0].ids.tolist())
            assert example.weight == pytest.approx(row["weight"] / len(step.examples))


def test_nothing_is_uploaded_or_committed_and_no_access_token_is_kept(adapted):
    recorded_trainer(adapted(), ROWS, RUN, hub_token="made-up-secret").train()
    files = [path for path in RUN.rglob("*") if path.is_file()]
    assert not any(b"made-up-secret" in path.read_bytes() for path in files)
    names = [path.relative_to(RUN).as_posix() for path in files]
    assert names and not list(filter_repo_objects(names, ignore_patterns=["_*"]))  # as Trainer.push_to_hub does
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


class Preempt(TrainerCallback):
    """Saves as `enable_jit_checkpoint` does, after which the Trainer still finishes the step."""

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 3:
            control.should_training_stop = True
            self.trainer._save_checkpoint(self.trainer.model, trial=None)


@pytest.mark.parametrize("folder", ["run", "elsewhere"])
def test_a_preempted_run_resumes_its_record(adapted, folder):
    start, preempt = adapted(), Preempt()
    preempt.trainer = recorded_trainer(copy.deepcopy(start), ROWS, RUN, callbacks=[preempt])
    preempt.trainer.train()
    recorded_trainer(model := copy.deepcopy(start), ROWS, folder).train(resume_from_checkpoint="run/checkpoint-3")
    assert [step.number for step in open_run(folder).record.steps(100)] == list(range(1, 9))
    assert_record_explains(start, model, Path(folder))


def test_a_run_resumed_from_unrecorded_steps_is_not_joined_to_a_record(adapted):
    recorded_trainer(adapted(), ROWS, "first", record=False, save_strategy="epoch").train()
    recorded_trainer(adapted(), ROWS, RUN, seed=3).train()
    recorded_trainer(adapted(), ROWS, RUN, save_strategy="epoch").train(resume_from_checkpoint="first/checkpoint-4")
    assert open_run(RUN / "checkpoint-8").record is None
    with pytest.raises(GradattrError, match="checkpoint-8"):
        open_run(RUN)


def test_a_reused_folder_stands_for_one_run(adapted):
    recorded_trainer(adapted(), ROWS, RUN, record=False, save_strategy="epoch", num_train_epochs=3).train()
    (trainer := recorded_trainer(adapted(), ROWS, RUN, save_strategy="epoch", seed=1)).train()
    trainer.save_model()
    recorded = open_run(RUN)  # in spite of the earlier run's checkpoint-12
    assert recorded.step == 8 and recorded.record
    with pytest.raises(GradattrError, match="checkpoint-12"):
        numbered_checkpoints(RUN)
    (later := recorded_trainer(adapted(), ROWS, RUN, record=False, seed=2)).train()
    later.save_model()
    with pytest.raises(GradattrError, match="--follow"):
        open_run(RUN)
    assert open_run(recorded.final).record


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_merged_adapter_is_told_from_a_base_in_another_precision(llama_folder, adapted, dtype):
    recorded_trainer(model := adapted(), ROWS, RUN).train()
    RunRecord(RUN).check_base_model(AutoModelForCausalLM.from_pretrained(llama_folder, dtype=dtype))
    with pytest.raises(GradattrError, match="--model"):
        RunRecord(RUN).check_base_model(model.merge_and_unload().to(dtype))


def test_a_file_of_the_users_in_the_record_is_never_deleted(adapted):
    recorded_trainer(adapted(), ROWS, RUN).train()
    shutil.copytree(RUN, "copy")
    (notes := open_run(RUN).final / "notes.txt").write_text("mine")
    with pytest.raises(GradattrError, match="notes.txt"):
        recorded_trainer(adapted(), ROWS, RUN).train()
    assert notes.read_text() == "mine" and open_run(RUN).record
    recorded_trainer(adapted(), ROWS, "copy").train()
    assert RunRecord(Path("copy")).run_id != RunRecord(RUN).run_id


@pytest.mark.gpu
def test_a_step_that_overflowed_under_fused_adam_is_recorded_as_skipped(adapted):
    options = {"use_cpu": False, "fp16": True, "optim": "adamw_torch_fused", "warmup_steps": 0}
    trainer, changed = recorded_trainer(model := adapted(), ROWS, RUN, num_train_epochs=4, **options), []
    trainer.accelerator.scaler._init_scale = 2.0**24

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.before = [weight.detach().clone() for weight in model.parameters()]

        def on_step_end(self, *args, **kwargs):
            changed.append(not all(map(torch.equal, self.before, model.parameters())))

    trainer.add_callback(Watch())
    trainer.train()
    assert [not step.skipped for step in RunRecord(RUN).steps(100)] == changed
    assert any(changed) and not all(changed)


def test_a_version_1_record_is_hidden_from_uploads_and_resumed():
    """Release b1ba5e9 recorded the first epoch of this run."""
    shutil.copytree(Path(__file__).with_name("stopped_run_version_1"), RUN)
    model = with_lora(tiny_model(), target_modules=["v_proj"])
    recorded_trainer(model, ROWS, RUN, save_strategy="epoch").train(resume_from_checkpoint=True)
    run = open_run(RUN)
    assert run.step == 8 and run.record.folder.name.startswith("_") and not (RUN / "gradattr-record").exists()
    examples = [example for step in run.record.steps(8) for example in step.examples]
    assert sorted(example.sequences[0].ids.tolist() for example in examples) == sorted(
        2 * [r["input_ids"] for r in ROWS]
    )
    assert {example.weight for example in examples} == {1}
