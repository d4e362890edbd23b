"""Defines `gradattr.Recorder`, the callback that records the run of a transformers or TRL trainer."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import Trainer, TrainerCallback

from gradattr.config.declare import as_flags
from gradattr.errors import GradattrError
from gradattr.models import adapter_weights
from gradattr.models.distributed.ranks import ONE_PROCESS, Ranks
from gradattr.models.distributed.sharded import fsdp1_units
from gradattr.training.optimizer import clipping_factor, save_optimizer_state
from gradattr.training.record.identity import sample_weights
from gradattr.training.record.run_record import FINAL, RECORD_FOLDER, REFERENCE, START
from gradattr.training.record.steps import RecordedBatch
from gradattr.training.recording import description, trainer_batches
from gradattr.training.recording.recorder import DEFAULT_SNAPSHOTS, RunRecorder
from gradattr.training.recording.writer import RecordWriter
from gradattr.training.saving import copy_weights, save_weights, unflatten_fsdp1
from gradattr.utils.console import note
from gradattr.utils.files import draft_folder


class Recorder(TrainerCallback):
    """A callback for the trainers of transformers and TRL, which records a run for `--follow`.

    It writes every batch, each step's learning rate and clipping factor, and the weights at the start and the end, to
    `_gradattr-record` in the trainer's output folder. It changes no weight. That folder holds the training data, so
    it is named in a way that a Trainer does not upload, and git ignores it.

    Args:
        snapshots: How many copies of the trainable weights to keep between the start and the end.

    Example:
        trainer = Trainer(model, args, train_dataset=rows, callbacks=[gradattr.Recorder()])
    """

    def __init__(self, snapshots: int = DEFAULT_SNAPSHOTS) -> None:
        if type(snapshots) is not int or snapshots < 1:
            raise GradattrError(f"snapshots must be a whole number of at least 1, not {snapshots!r:.40}.")
        self._snapshots = snapshots
        self._watcher: _TrainerWatcher | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher:  # an earlier run ended with an error
            self._watcher.detach()
        trainer, variables = _find_calling_trainer()
        watcher = _TrainerWatcher(trainer, Path(trainer._get_output_dir(variables.get("trial"))), self._snapshots)
        self._watcher = watcher if watcher.attach(variables["resume_from_checkpoint"]) else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher:
            self._watcher.begin_step()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher:
            self._watcher.end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.detach()
            watcher.finish()


def _find_calling_trainer() -> tuple[Trainer, dict[str, Any]]:
    """Return the running Trainer and the local variables of its loop, by searching the call stack.

    A callback is given neither the Trainer nor its batches, so there is no other way to reach them.
    """
    frame = inspect.currentframe()
    while frame is not None:
        trainer = frame.f_locals.get("self")
        if isinstance(trainer, Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return trainer, frame.f_locals
        frame = frame.f_back
    raise GradattrError("gradattr.Recorder works only as a callback of a transformers Trainer, or of a subclass.")


class _TrainerWatcher:
    """Passes one call of `Trainer.train` to a `RunRecorder`, by wrapping three of the Trainer's methods meanwhile."""

    def __init__(self, trainer: Any, run: Path, snapshots: int) -> None:
        self._trainer = trainer
        self._run = run
        self._state = trainer.state
        self._first_step = trainer.state.global_step + 1
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._optimizer = description.unwrap_optimizer(trainer.optimizer)
        self._is_flattened = trainer.is_deepspeed_enabled or bool(fsdp1_units(trainer.model_wrapped))
        self._loss = description.describe_loss(trainer)
        self._has_custom_loss = description.has_custom_loss(trainer)
        self._ranks = ONE_PROCESS
        if dist.is_initialized() and dist.get_world_size() > 1:
            group = dist.new_group(backend="gloo")
            self._ranks = Ranks("ddp", dist.get_rank(), dist.get_world_size(), trainer.args.device, group)
        self._restore_methods = ExitStack()
        # These three describe the current step.
        self._batches: list[RecordedBatch] = []
        self._rates: list[float] = []
        self._grad_norm: Any = None
        optimizer = None if self._is_flattened else self._optimizer
        steps, done = trainer.state.max_steps, trainer.state.global_step
        with unflatten_fsdp1(trainer.model_wrapped):
            self._recorder = RunRecorder(
                run, self._model, optimizer, self._ranks, snapshots=snapshots, steps=steps, done=done
            )

    def attach(self, resume_from_checkpoint: Any) -> bool:
        """Start recording. Return False, and record nothing, if the run resumes from steps that were not recorded."""
        self._ranks.run_on_first(lambda: RecordWriter(self._run).rename_version_1_folder())
        if self._first_step > 1 and not self._recorder.resume_from(Path(resume_from_checkpoint)):
            return False
        self._recorder.check_disk(with_final=True)
        trainer = self._trainer
        with unflatten_fsdp1(trainer.model_wrapped):
            self._recorder.describe(
                trainer.processing_class,
                trainer=description.describe_trainer(trainer),
                loss=self._loss,
                optimizer=description.describe_optimizer(trainer.optimizer, self._model),
            )
            if hasattr(trainer, "ref_model") and self._first_step == 1:
                self._recorder.update_description(reference=self._record_dpo_reference())
        if self._has_custom_loss and self._loss["kind"] == "dpo":
            self._set_unknown_loss("a custom loss")
        self._wrap("training_step", self._training_step)
        self._wrap("_get_grad_norm", self._get_grad_norm)
        self._wrap("_save_checkpoint", self._save_checkpoint)  # a preempted run saves without calling on_save
        return True

    def detach(self) -> None:
        """Give the Trainer its original methods back."""
        self._restore_methods.close()

    def begin_step(self) -> None:
        # Read the rates now, because DeepSpeed advances its scheduler within the backward pass.
        self._rates = [float(group["lr"] or 0) for group in self._optimizer.param_groups]
        self._batches = []
        self._recorder.before_step(self._state.global_step + 1)

    def end_step(self) -> None:
        trainer = self._trainer
        grad_norm = 0.0 if self._grad_norm is None else float(self._grad_norm)
        if trainer.is_deepspeed_enabled:
            skipped = not trainer.deepspeed.was_step_applied()
            max_norm = trainer.deepspeed.gradient_clipping()
        else:
            # A fused optimizer skips a step that overflowed without telling accelerate.
            skipped = trainer.accelerator.optimizer_step_was_skipped or not math.isfinite(grad_norm)
            max_norm = trainer.args.max_grad_norm
        clip = 1.0 if skipped else clipping_factor(grad_norm, max_norm)
        self._recorder.after_step(self._state.global_step + 1, self._batches, self._rates, clip=clip, skipped=skipped)

    def finish(self) -> None:
        """Write the remaining steps and the final weights."""
        step = self._state.global_step
        if step == 0:
            return
        if step < self._first_step:  # the run resumed from its last step, and took no other
            self._recorder.open_record()
        self._recorder.flush_steps()
        # Any rank may be the one whose batch showed that the loss is not what the arguments say.
        for loss in self._ranks.all_gather(self._loss):
            self._set_unknown_loss(loss.get("name"))
        if self._trainer.args.load_best_model_at_end and self._state.best_model_checkpoint:
            name = Path(self._state.best_model_checkpoint).name
            step = int(name.removeprefix("checkpoint-"))
            if (self._run / name).is_dir():
                self._recorder.add_checkpoint(name, step, final=True)
            else:  # it is in the folder that the run resumed from
                self._save_final(step, with_optimizer=False)
        else:
            self._save_final(step, with_optimizer=True)
        self._ranks.wait()
        if self._loss["kind"] == "unknown":
            note(f"Recorded, but --follow cannot compute gradients for {self._loss['name']}.")
        else:
            command = f"gradattr trace {as_flags({'follow': self._run})} --data D --prompts P ..."
            note(f"Recorded. To find the rows behind a behaviour: {command}")

    def _record_dpo_reference(self) -> str | None:
        """Return the record's subfolder that holds DPO's reference model, and save that model if it is a new one.

        None means the model with its adapter disabled.
        """
        has_adapter = isinstance(self._model, PeftModel)
        if self._trainer.ref_model is None:
            # TRL copies an adapter that it did not create itself as "ref", and compares with that frozen copy.
            return None if has_adapter and "ref" not in self._model.peft_config else START
        reference = self._trainer.accelerator.unwrap_model(self._trainer.ref_model)
        with unflatten_fsdp1(self._trainer.ref_model):
            reference_weights, model_weights = sample_weights(reference), sample_weights(self._model)
            if all(
                name in model_weights and (reference_weights[name] == model_weights[name]).all()
                for name in reference_weights
            ):
                if reference_weights.keys() == model_weights.keys():
                    return START
                if (
                    has_adapter
                    and reference_weights.keys() == model_weights.keys() - adapter_weights(self._model).keys()
                ):
                    return None
            self._recorder.add_model(REFERENCE, reference, self._trainer.processing_class)
        return REFERENCE

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """Until `detach`, replace this method of the Trainer with `wrapper(original, ...)`."""
        original = getattr(self._trainer, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            # A run that raised an error leaves the wrappers in place, but the Trainer's next run has a new state.
            if self._trainer.state is self._state:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        if name in vars(self._trainer):
            self._restore_methods.callback(setattr, self._trainer, name, original)
        else:
            self._restore_methods.callback(delattr, self._trainer, name)
        setattr(self._trainer, name, method)

    def _training_step(self, original: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        recorded = trainer_batches.recordable_inputs(inputs)
        self._set_unknown_loss(trainer_batches.unrecorded_input(inputs))
        candidates = trainer_batches.possible_normalizers(self._trainer, recorded, num_items_in_batch)
        device = self._trainer.args.device
        rng_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        is_cross_entropy = self._loss["kind"] == "cross_entropy"

        normalizer: float | None = candidates[0]
        if self._has_custom_loss and is_cross_entropy and "labels" in inputs:
            with trainer_batches.capture_cross_entropy(self._model, inputs["labels"]) as summed_cross_entropy:
                loss = original(model, inputs, num_items_in_batch)
            share_of_step = float(loss) / self._trainer.accelerator.num_processes
            normalizer = trainer_batches.measured_normalizer(candidates, summed_cross_entropy(), share_of_step)
        else:
            loss = original(model, inputs, num_items_in_batch)
        if normalizer is None or (is_cross_entropy and "labels" not in recorded):
            self._set_unknown_loss("a custom loss")
        self._batches.append(RecordedBatch(self._ranks.rank, recorded, normalizer or candidates[0], rng_state.numpy()))
        return loss

    def _get_grad_norm(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._grad_norm = original(*args, **kwargs)
        return self._grad_norm

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> None:
        step = self._state.global_step
        name = f"checkpoint-{step}"
        self._recorder.flush_steps()
        if self._recorder.writer:
            self._recorder.writer.update(saving=name)
        original(*args, **kwargs)
        if (self._run / name).is_dir():  # with save_total_limit, the Trainer may have deleted it at once
            self._recorder.add_checkpoint(name, step, final=False)

    def _set_unknown_loss(self, name: str | None) -> None:
        """If `name` is given, record that the trainer's arguments do not describe its loss, which prevents replay."""
        if name and self._loss["kind"] != "unknown":
            self._loss = description.unknown_loss(name)
            trainer = description.describe_trainer(self._trainer) | {"class": f"a trainer with {name}"}
            self._recorder.update_description(loss=self._loss, trainer=trainer)

    def _save_final(self, step: int, *, with_optimizer: bool) -> None:
        """Save the last weights and optimizer state in the record, because the Trainer may save neither."""
        trainer, writer = self._trainer, self._recorder.writer
        name = f"{RECORD_FOLDER}/{FINAL}"
        with unflatten_fsdp1(trainer.model_wrapped):
            weights = copy_weights(self._model, self._ranks)
        with writer.write_model(FINAL) if writer else nullcontext():
            draft = draft_folder(self._run / name)
            if writer:
                save_weights(draft, self._model, weights, trainer.processing_class)
            self._ranks.wait()
            if with_optimizer and self._is_flattened:
                trainer._save_optimizer_and_scheduler(str(draft))
            elif with_optimizer and self._recorder.is_adam:
                save_optimizer_state(self._optimizer, self._model, self._ranks, draft)
            self._ranks.wait()
            self._recorder.add_checkpoint(name, step, final=True, draft=draft)
