"""Builds the Trainer that made a run from its recorded arguments, and feeds it the recorded batches."""

import copy
import importlib.util
import inspect
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers
from peft import load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.optimization import Adafactor

from gradattr.config.model import ModelOptions
from gradattr.errors import GradattrError
from gradattr.models import choose_device, language_model, load_model, load_tokenizer, named_weights
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedBatch, RecordedStep
from gradattr.training.recording.description import describe_optimizer

# A record can name only these trainers and optimizers, so it cannot make us import or run other code.
_TRAINERS = {"Trainer": "TrainingArguments", "SFTTrainer": "SFTConfig", "DPOTrainer": "DPOConfig"}
_OPTIMIZERS = {
    f"{kind.__module__}.{kind.__qualname__}": kind
    for kind in (*vars(torch.optim).values(), Adafactor)
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
}
# DeepSpeed's kernels for AdamW.
_OPTIMIZERS["deepspeed.ops.adam.fused_adam.FusedAdam"] = torch.optim.AdamW
_OPTIMIZERS["deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam"] = torch.optim.AdamW

# The arguments that decide the weights or the memory, given the batches. Every other one keeps its default, so that
# nothing is pushed, reported, evaluated or downloaded.
_REPLAYED_ARGUMENTS = {
    *("optim", "optim_args", "optim_target_modules", "learning_rate", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("seed", "bf16", "fp16", "use_cache", "label_names", "label_smoothing_factor", "neftune_noise_alpha"),
    *("gradient_checkpointing", "gradient_checkpointing_kwargs"),
    # TRL's
    *("loss_type", "router_aux_loss_coef", "disable_dropout", "precompute_ref_log_probs", "beta", "loss_weights"),
    *("label_smoothing", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef", "use_weighting", "discopop_tau"),
    *("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
}
_CUDA_ARGUMENTS = {"tf32", "use_liger_kernel", "liger_kernel_config", "activation_offloading"}
_SCHEDULES_NEEDING_EVALUATION = ("reduce_lr_on_plateau", "greedy")


def obstacle_to_replay(record: RunRecord) -> str | None:
    """Return the reason why a Trainer's run cannot be replayed, or None if it can be."""
    name = record.trainer["class"]
    if name not in _TRAINERS:
        return f"it was made by {name}, and only the built-in losses of {', '.join(_TRAINERS)} can be repeated"
    if name != "Trainer" and importlib.util.find_spec("trl") is None:
        return f"it was made by {name}, and trl is not installed"
    if any("max_momentum" in group for group in record.optimizer["groups"]):
        return "its scheduler, OneCycleLR or CyclicLR, also changes the momentum, which is not recorded"
    return None


def train_on_steps(
    model: Any,
    record: RunRecord,
    steps: Iterator[RecordedStep],
    last_step: int,
    loading: ModelOptions,
    on_step: Callable[[], object],
) -> None:
    """Train `model` in place. It must have the run's starting weights, with the run's parameters trainable."""
    name = record.trainer["class"]
    library = transformers if name == "Trainer" else importlib.import_module("trl")
    _restore_precision(model, record)
    generation_config = copy.deepcopy(language_model(model).generation_config)  # TRL edits its stop tokens

    class ReplayTrainer(getattr(library, name)):  # type: ignore[misc]
        """Presents each recorded step to Trainer's loop as one batch, so it may have any number of micro-batches."""

        def get_train_dataloader(self) -> DataLoader:
            return DataLoader([{"step": number} for number in range(1, last_step + 1)], batch_size=None)  # type: ignore[arg-type]

        def training_step(self, wrapped: nn.Module, *_: Any, **__: Any) -> Tensor:
            step = next(steps)
            _set_rates(self.optimizer, model, record, step)
            # float16's scaler finds an overflow by itself, and needs gradients to do so.
            if not step.skipped or self.accelerator.scaler is not None:
                for inputs, token_count in _prepare_batches(self, record, step):
                    self.current_gradient_accumulation_steps = len(step.batches)
                    super().training_step(wrapped, inputs, token_count)
            on_step()
            if step.number == last_step:
                self.control.should_training_stop = True
            return torch.zeros((), device=self.args.device)

        # TRL would prepare the placeholder dataset. The recorded batches are already prepared.
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

        _precompute_ref_logps = _prepare_dataset

    with tempfile.TemporaryDirectory(prefix="gradattr-") as unused_output:
        arguments = _training_arguments(getattr(library, _TRAINERS[name]), record, loading, unused_output)
        trl_keywords = {} if name == "Trainer" else _trl_keywords(record, loading)
        trainer = ReplayTrainer(model=model, args=arguments, **trl_keywords)
        trainer.remove_callback(transformers.PrinterCallback)
        if "ref" in getattr(model, "peft_config", ()):
            _set_reference_adapter(model, record)
        _use_recorded_optimizer(trainer, model, record)
        trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    trainer.accelerator.free_memory()
    language_model(model).generation_config = generation_config
    if "ref" in getattr(model, "peft_config", ()):
        model.delete_adapter("ref")


def _restore_precision(model: Any, record: RunRecord) -> None:
    """Give the trainable weights the dtype that they had in the run, since half precision rounds updates."""
    arguments = record.trainer["arguments"]
    if arguments.get("deepspeed") or arguments.get("fsdp"):  # both update float32 copies of the weights
        dtypes = {torch.float32}
    elif hasattr(model, "peft_config"):  # peft loads every adapter in float32
        dtypes = {weight.dtype for weight in load_peft_weights(str(record.start), device="cpu").values()}
    else:
        return
    for weight in model.parameters():
        if weight.requires_grad and len(dtypes) == 1:
            weight.data = weight.data.to(*dtypes)


def _training_arguments(kind: Any, record: RunRecord, loading: ModelOptions, output_dir: str) -> Any:
    """Build `kind`, which is TrainingArguments or one of TRL's subclasses, from the recorded arguments."""
    device = choose_device(loading.device)
    if device.index:
        raise GradattrError(
            f"A Trainer always takes the first GPU. In place of --device, set CUDA_VISIBLE_DEVICES={device.index}."
        )
    repeated = _REPLAYED_ARGUMENTS | (_CUDA_ARGUMENTS if device.type == "cuda" else set())
    repeated &= {field.name for field in fields(kind)}
    values = {key: value for key, value in record.trainer["arguments"].items() if key in repeated}
    if values.get("lr_scheduler_type") in _SCHEDULES_NEEDING_EVALUATION:  # the recorded rates replace them
        values |= {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": None}
    if loading.activation_checkpointing:
        values["gradient_checkpointing"] = True
    if hasattr(kind, "activation_checkpointing"):  # the newer name, in transformers 5.23 and later
        values = {key.replace("gradient_checkpointing", "activation_checkpointing"): values[key] for key in values}
    arguments = kind(
        **values,
        output_dir=output_dir,
        max_steps=record.trainer["steps"],
        use_cpu=device.type == "cpu",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # as Trainer itself turns DataParallel off
    return arguments


def _trl_keywords(record: RunRecord, loading: ModelOptions) -> dict[str, Any]:
    """Return the keywords that TRL's trainers need besides the model and the arguments."""
    from datasets import Dataset

    keywords = {"processing_class": load_tokenizer(loading), "train_dataset": Dataset.from_dict({"input_ids": [[0]]})}
    is_precomputed = record.trainer["arguments"].get("precompute_ref_log_probs")
    if record.reference and not (record.reference / "adapter_config.json").is_file() and not is_precomputed:
        keywords["ref_model"] = load_model(replace(loading, model=str(record.reference), revision=None, adapter=None))
    return keywords


def _set_reference_adapter(model: Any, record: RunRecord) -> None:
    """Load the run's reference into DPOTrainer's "ref" adapter, or delete that adapter if the run had none."""
    if record.reference and (record.reference / "adapter_config.json").is_file():
        set_peft_model_state_dict(model, load_peft_weights(str(record.reference), device="cpu"), adapter_name="ref")
    else:
        model.delete_adapter("ref")


def _use_recorded_optimizer(trainer: Any, model: nn.Module, record: RunRecord) -> None:
    """Replace the optimizer that the arguments give if the run had another, such as the user's or DeepSpeed's."""
    recorded = record.optimizer
    rebuilt = describe_optimizer(trainer.create_optimizer(), model)
    # A scheduler has added initial_lr to the recorded groups.
    groups = [{key: value for key, value in group.items() if key != "initial_lr"} for group in recorded["groups"]]
    if rebuilt == recorded | {"groups": groups}:
        return
    kind = type(trainer.optimizer) if rebuilt["class"] == recorded["class"] else _OPTIMIZERS.get(recorded["class"])
    if kind is None:
        raise GradattrError(
            f"The run in {record.run} cannot be replayed with --follow: its optimizer, {recorded['class']}, is neither "
            "one of Trainer's nor in torch.optim. Train again with your own script, "
            "and use `gradattr evaluate compare`."
        )
    weights = named_weights(model)
    accepted = inspect.signature(kind).parameters
    groups = [
        {key: value for key, value in group.items() if key in accepted}
        | {"params": [weights[name] for name in group["names"]], "lr": 1.0}  # each step sets its own rate
        for group in groups
        if group["names"]
    ]
    trainer.optimizer = kind(groups, **{key: value for key, value in groups[0].items() if key != "params"})


def _set_rates(optimizer: Any, model: nn.Module, record: RunRecord, step: RecordedStep) -> None:
    """Apply the step's recorded learning rates, which are right even for a scheduler that we cannot rebuild."""
    weights = named_weights(model)
    groups = zip(record.optimizer["groups"], step.rates, strict=True)
    rates = {weights[name]: rate for group, rate in groups for name in group["names"]}
    for group in optimizer.param_groups:
        if group["params"] and group["params"][0] in rates:
            group["lr"] = rates[group["params"][0]]


def _prepare_batches(trainer: Any, record: RunRecord, step: RecordedStep) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each micro-batch with the token count that its loss is divided by, counted again after masking.

    The random state is set before each one, so that dropout draws the masks that it drew in the run.
    """
    groups = [step.batches]
    if not record.trainer["arguments"].get("average_tokens_across_devices", True):  # each rank counted separately
        groups = [list(group) for _, group in groupby(step.batches, lambda batch: batch.rank)]
    device = trainer.args.device
    for group in groups:
        all_inputs, token_count = trainer.get_batch_samples(map(_to_tensors, group), len(group), device)
        if token_count is not None:
            token_count = token_count.clamp(min=1) * len(groups)  # the ranks' gradients were averaged
        for batch, inputs in zip(group, all_inputs, strict=True):
            _set_rng_state(batch, device)
            yield inputs, token_count


def _to_tensors(batch: RecordedBatch) -> dict[str, Any]:
    return {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in batch.inputs.items()}


def _set_rng_state(batch: RecordedBatch, device: torch.device) -> None:
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    # The state of another kind of device has another size, and would not give the same masks anyway.
    if batch.rng_state is not None and batch.rng_state.shape == generator.get_state().shape:
        generator.set_state(torch.tensor(batch.rng_state))
