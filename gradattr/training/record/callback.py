"""`gradattr.Recorder`, the callback that records the run of a Trainer."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from peft import PeftModel
from transformers import Trainer, TrainerCallback

from gradattr.config.declare import as_flags
from gradattr.errors import GradattrError
from gradattr.models import adapter_weights
from gradattr.models.ranks import ONE_PROCESS, Ranks
from gradattr.models.sharded import fsdp1_units
from gradattr.training.optimizer import save_state
from gradattr.training.record import description, trainer_batches
from gradattr.training.record.identity import sample_weights
from gradattr.training.record.recorder import SNAPSHOTS, RunRecorder, clipping_factor
from gradattr.training.record.run_record import FINAL, RECORD_FOLDER, REFERENCE, START, RunRecord
from gradattr.training.record.steps import RecordedBatch
from gradattr.training.saving import copy_weights, save_weights, unflattened
from gradattr.utils.console import note
from gradattr.utils.files import draft_folder


class Recorder(TrainerCallback):
    """A callback for the trainers of transformers and TRL, which records a run for `--follow`.

    It writes every batch, each step's learning rate and clipping, the weights at the start and the end, and
    `snapshots` copies in between, to `_gradattr-record` in the trainer's output folder. It changes no weight.
    That folder holds the training data. A Trainer does not upload it, and git ignores it.

    Example:
        trainer = Trainer(model, args, train_dataset=rows, callbacks=[gradattr.Recorder()])
    """

    def __init__(self, snapshots: int = SNAPSHOTS) -> None:
        if type(snapshots) is not int or snapshots < 1:
            raise GradattrError(f"snapshots must be a whole number of at least 1, not {snapshots!r:.40}.")
        self._snapshots = snapshots
        self._watcher: _TrainerWatcher | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher:
            self._watcher.detach()
        self._watcher = _TrainerWatcher.attach(*_calling_trainer(), self._snapshots)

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


def _calling_trainer() -> tuple[Trainer, dict[str, Any]]:
    """The Trainer whose loop is running, and that loop's variables. A callback is told neither it nor its batches."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return trainer, frame.f_locals
    raise GradattrError("gradattr.Recorder works only as a callback of a transformers Trainer, or of a subclass.")


class _TrainerWatcher:
    """Records one call of `Trainer.train`, by wrapping three of that Trainer's methods for as long as it runs."""

    def __init__(self, trainer: Any, run: Path, snapshots: int) -> None:
        self._trainer, self._run, self._state = trainer, run, trainer.state
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._ranks = ONE_PROCESS
        if dist.is_initialized() and (count := dist.get_world_size()) > 1:
            self._ranks = Ranks("ddp", dist.get_rank(), count, trainer.args.device, dist.new_group(backend="gloo"))
        self._optimizer = description.plain_optimizer(trainer.optimizer)
        self._is_flattened = trainer.is_deepspeed_enabled or bool(fsdp1_units(trainer.model_wrapped))
        self._loss, self._checks_loss = description.describe_loss(trainer), description.has_custom_loss(trainer)
        self._first_step = self._state.global_step + 1
        self._batches: list[RecordedBatch] = []
        self._rates: list[float] = []
        self._grad_norm: Any = None
        self._wrapped = ExitStack()
        with unflattened(trainer.model_wrapped):
            steps = {"snapshots": snapshots, "steps": self._state.max_steps, "done": self._state.global_step}
            optimizer = None if self._is_flattened else self._optimizer
            self._recorder = RunRecorder(run, self._model, optimizer, self._ranks, **steps)

    @classmethod
    def attach(cls, trainer: Any, variables: dict[str, Any], snapshots: int) -> "_TrainerWatcher | None":
        """None for a run that resumes from steps that were not recorded."""
        watcher = cls(trainer, Path(trainer._get_output_dir(variables.get("trial"))), snapshots)
        watcher._ranks.run_on_first(lambda: RunRecord(watcher._run).hide())
        if trainer.state.global_step and not watcher._recorder.continues(Path(variables["resume_from_checkpoint"])):
            return None
        watcher._recorder.announce(with_final=True)
        watcher._describe()
        watcher._wrap("training_step", watcher._training_step)
        watcher._wrap("_get_grad_norm", watcher._get_grad_norm)
        watcher._wrap("_save_checkpoint", watcher._save_checkpoint)  # a preempted run saves without any event
        return watcher

    def detach(self) -> None:
        self._wrapped.close()

    def begin_step(self) -> None:
        # Read now, since DeepSpeed advances its scheduler within the backward pass.
        self._rates = [float(group["lr"] or 0) for group in self._optimizer.param_groups]
        self._batches = []
        self._recorder.before_step(self._state.global_step + 1)

    def end_step(self) -> None:
        trainer, max_norm = self._trainer, self._trainer.args.max_grad_norm
        grad_norm = 0.0 if self._grad_norm is None else float(self._grad_norm)
        # A fused optimizer skips a step that overflowed without telling accelerate.
        skipped = trainer.accelerator.optimizer_step_was_skipped or not math.isfinite(grad_norm)
        if trainer.is_deepspeed_enabled:
            skipped, max_norm = not trainer.deepspeed.was_step_applied(), trainer.deepspeed.gradient_clipping()
        clip = 1.0 if skipped else clipping_factor(grad_norm, max_norm)
        self._recorder.after_step(self._state.global_step + 1, self._batches, self._rates, clip=clip, skipped=skipped)

    def finish(self) -> None:
        step, args = self._state.global_step, self._trainer.args
        if step < self._first_step:
            if not step:
                return
            self._recorder.begin()  # it resumed from its last step
        self._recorder.write_steps()
        # Any rank may be the one whose batch showed that the loss is not what the arguments say.
        for loss in self._ranks.all_gather(self._loss):
            self._set_unknown_loss(loss.get("name"))
        if args.load_best_model_at_end and self._state.best_model_checkpoint:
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

    def _describe(self) -> None:
        trainer, tokenizer = self._trainer, self._trainer.processing_class
        with unflattened(trainer.model_wrapped):
            self._recorder.describe(
                tokenizer,
                trainer=description.describe_trainer(trainer),
                loss=self._loss,
                optimizer=description.describe_optimizer(trainer.optimizer, self._model),
            )
            if hasattr(trainer, "ref_model") and self._first_step == 1:
                self._recorder.amend(reference=self._keep_reference())
        if self._checks_loss and self._loss["kind"] == "dpo":
            self._set_unknown_loss("a custom loss")

    def _keep_reference(self) -> str | None:
        """The name of the record's folder that has DPO's reference, or None for the model without its adapter."""
        has_adapter = isinstance(self._model, PeftModel)
        if self._trainer.ref_model is None:
            # TRL copies an adapter that it did not create itself, and compares with that frozen copy.
            return None if has_adapter and "ref" not in self._model.peft_config else START
        reference = self._trainer.accelerator.unwrap_model(self._trainer.ref_model)
        with unflattened(self._trainer.ref_model):
            samples, ours = sample_weights(reference), sample_weights(self._model)
            if samples.keys() == ours.keys() and all((samples[name] == ours[name]).all() for name in ours):
                return START
            is_base = has_adapter and samples.keys() == ours.keys() - adapter_weights(self._model).keys()
            if is_base and all((samples[name] == ours[name]).all() for name in samples):
                return None
            self._recorder.keep_model(REFERENCE, reference, self._trainer.processing_class)
        return REFERENCE

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        attributes, original = vars(self._trainer), getattr(self._trainer, name)
        if name in attributes:
            self._wrapped.callback(attributes.__setitem__, name, original)
        else:
            self._wrapped.callback(attributes.pop, name)
        attributes[name] = partial(self._call, original, wrapper)

    def _call(self, original: Callable[..., Any], wrapper: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A run that raised an error leaves the wrappers in place, and the next run has a new state.
        is_our_run = self._trainer.state is self._state
        return wrapper(original, *args, **kwargs) if is_our_run else original(*args, **kwargs)

    def _training_step(self, original: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        recorded = trainer_batches.recordable_inputs(inputs)
        self._set_unknown_loss(trainer_batches.unrecorded_input(inputs))
        normalizers = trainer_batches.possible_normalizers(self._trainer, recorded, num_items_in_batch)
        normalizer: float | None = normalizers[0]
        if self._checks_loss and self._loss["kind"] == "cross_entropy" and "labels" in inputs:
            with trainer_batches.watching_cross_entropy(self._model, inputs["labels"]) as summed:
                loss = original(model, inputs, num_items_in_batch)
            share = float(loss) / self._trainer.accelerator.num_processes
            normalizer = trainer_batches.measured_normalizer(normalizers, summed(), share)
        else:
            loss = original(model, inputs, num_items_in_batch)
        if normalizer is None or (self._loss["kind"] == "cross_entropy" and "labels" not in recorded):
            self._set_unknown_loss("a custom loss")
        self._batches.append(RecordedBatch(self._ranks.rank, recorded, normalizer or normalizers[0]))
        return loss

    def _get_grad_norm(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._grad_norm = original(*args, **kwargs)
        return self._grad_norm

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> None:
        step = self._state.global_step
        self._recorder.write_steps()
        if self._recorder.record:
            self._recorder.record.update(saving=f"checkpoint-{step}")
        original(*args, **kwargs)
        # With save_total_limit, the Trainer may have deleted it at once.
        if (self._run / f"checkpoint-{step}").is_dir():
            self._recorder.add_checkpoint(f"checkpoint-{step}", step, final=False)

    def _set_unknown_loss(self, name: str | None) -> None:
        """For a loss that the arguments do not describe, so that a trainer built from them cannot repeat it."""
        if name and self._loss["kind"] != "unknown":
            self._loss = description.unknown_loss(name)
            trainer = description.describe_trainer(self._trainer) | {"class": f"a trainer with {name}"}
            self._recorder.amend(loss=self._loss, trainer=trainer)

    def _save_final(self, step: int, *, with_optimizer: bool) -> None:
        """A Trainer need not save its last weights, or its optimizer's state."""
        trainer, record, name = self._trainer, self._recorder.record, f"{RECORD_FOLDER}/{FINAL}"
        with unflattened(trainer.model_wrapped):
            weights = copy_weights(self._model, self._ranks)
        with record.write_model(FINAL) if record else nullcontext():
            draft = draft_folder(self._run / name)
            if record:
                save_weights(draft, self._model, weights, trainer.processing_class)
            self._ranks.wait()
            if with_optimizer and self._is_flattened:
                trainer._save_optimizer_and_scheduler(str(draft))
            elif with_optimizer and self._recorder.is_adam:
                save_state(self._optimizer, self._model, self._ranks, draft)
            self._ranks.wait()
            self._recorder.add_checkpoint(name, step, final=True, draft=draft)
