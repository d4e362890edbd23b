"""`gradattr.Recorder`: what a Trainer's events and its model's inputs mean for a run's record."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor
from transformers import TrainerCallback

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.files import atomic_folder, draft_folder, explained
from gradattr.following.matching import count_labelled
from gradattr.following.record import FINAL
from gradattr.models import language_model
from gradattr.models.ranks import ONE_PROCESS, Ranks
from gradattr.models.sharded import engine_of, fsdp1_units, release
from gradattr.training.model import gathered_state
from gradattr.training.optimizer import save_state
from gradattr.training.recorder import SNAPSHOTS, RunRecorder


class Recorder(TrainerCallback):
    """A callback for the trainers of transformers and TRL, which records a run for `gradattr collect --follow`.

    It writes the tokens and learning rate of each step, `snapshots` evenly spread copies of the trained weights and
    Adam's scale, and the final model, to `gradattr-record` in the trainer's output folder. It changes no weight.
    """

    def __init__(self, snapshots: int = SNAPSHOTS) -> None:
        if type(snapshots) is not int or snapshots < 1:
            raise GradattrError(f"snapshots must be a whole number of at least 1, not {snapshots!r:.40}.")
        self._snapshots, self._hooks, self._ranks = snapshots, ExitStack(), ONE_PROCESS
        self._labels: dict[int, Tensor] = {}  # by the identity of their input_ids
        self._inputs = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model, optimizer = given["model"], given["optimizer"]
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._ranks = Ranks(
                "ddp", dist.get_rank(), dist.get_world_size(), args.device, dist.new_group(backend="gloo")
            )
        self._inputs = 0
        flattened = bool(args.deepspeed_plugin or args.deepspeed or fsdp1_units(model))
        self._optimizer = None if flattened else getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
        steps = {"snapshots": self._snapshots, "steps": state.max_steps, "done": state.global_step}
        self._recorder = RunRecorder(Path(args.output_dir), model, self._optimizer, self._ranks, **steps)
        self._recorder.announce(with_final=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._recorder.before_step(state.global_step + 1)
        # Only while a step runs, so that the model can be copied or saved as ever. Some trainers call the backbone.
        self._hooks.close()
        for module, hook in (
            (given["model"], self._see_labels),
            (language_model(given["model"]).base_model, self._see),
        ):
            self._hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._hooks.close()
        if not self._inputs:
            raise GradattrError("The Recorder saw no input_ids in this step, so it cannot record this trainer's rows.")
        skipped = bool(getattr(given["optimizer"], "step_was_skipped", False))
        self._recorder.after_step(state.global_step + 1, given["optimizer"].param_groups, skipped=skipped)
        self._labels.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_save or control.should_evaluate:  # an evaluation may decide to save
            self._recorder.write_steps(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._recorder.write_steps(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._recorder.write_steps(state.global_step)
        self._recorder.list_checkpoint(f"checkpoint-{state.global_step}", state.global_step, final=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        step, run = state.global_step, Path(args.output_dir)
        if not self._inputs:  # it resumed from its last step
            return
        self._recorder.write_steps(step)
        if args.load_best_model_at_end and state.best_model_checkpoint:
            name = Path(state.best_model_checkpoint).name
            step = int(name.removeprefix("checkpoint-"))
        elif self._optimizer is None:
            name = f"checkpoint-{step}"
        else:
            name = FINAL
            self._save(run / FINAL, given["model"], given["processing_class"], args)
        self._recorder.list_checkpoint(name, step, final=True)
        self._ranks.wait()
        note(f"Recorded. To find the rows behind a behaviour: gradattr trace --follow {run} --data D --prompts P ...")

    def _save(self, folder: Path, model: Any, tokenizer: Any, args: Any) -> None:
        ranks, extra = self._ranks, dict[str, Any]()
        adapter = model.active_adapter if isinstance(model, PeftModel) else None
        if adapter:
            extra["selected_adapters"] = [adapter]
        if engine_of(model) == "fsdp":
            release(model)
            tables = [layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
            tensors = model.state_dict(keep_vars=True).items()
            names = [n for n, own in tensors if not adapter or own.requires_grad or any(own is t for t in tables)]
            extra["state_dict"] = gathered_state(model, names, ranks)
        with explained(folder), atomic_folder(folder) if ranks.first else nullcontext():
            draft = draft_folder(folder)
            if ranks.first:
                model.save_pretrained(draft, **extra)
                for path in list(draft.glob(f"{adapter}/*")):  # peft gives any but the default adapter a folder
                    path.rename(draft / path.name)
                torch.save(args, draft / "training_args.bin")
                if hasattr(tokenizer, "save_pretrained"):
                    tokenizer.save_pretrained(draft)
            if self._recorder.is_adam:
                save_state(self._optimizer, model, ranks, draft)  # type: ignore[arg-type]

    @torch.compiler.disable
    def _see_labels(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(labels := kwargs.get("labels"), Tensor):
            self._labels[id(kwargs.get("input_ids"))] = labels

    @torch.compiler.disable
    def _see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids_ST = args[0] if args else kwargs.get("input_ids")
        labels_ST = self._labels.pop(id(ids_ST), None)
        # Without gradients, a trainer samples replies or runs its reference.
        if isinstance(ids_ST, Tensor) and torch.is_grad_enabled():
            self._inputs += 1
            given = kwargs.get("attention_mask"), kwargs.get("position_ids"), labels_ST
            fitting = [x.cpu().numpy() if isinstance(x, Tensor) and x.shape == ids_ST.shape else None for x in given]
            for ids, labelled in _sequences(ids_ST.cpu().numpy(), *fitting):
                self._recorder.add(ids, labelled)


def _sequences(
    ids_ST: np.ndarray, mask_ST: np.ndarray | None, positions_ST: np.ndarray | None, labels_ST: np.ndarray | None
) -> Iterator[tuple[np.ndarray, int]]:
    """Without padding, and cut where packed rows start their positions again or their mask has another number."""
    for row, ids in enumerate(ids_ST):
        mask = np.ones_like(ids) if mask_ST is None else mask_ST[row]
        real = np.flatnonzero(mask)
        starts = mask[real[1:]] != mask[real[:-1]]
        if positions_ST is not None:
            starts |= positions_ST[row, real[1:]] == 0
        for own in np.split(real, np.flatnonzero(starts) + 1):
            if len(own) > 1 and (labelled := count_labelled(None if labels_ST is None else labels_ST[row, own])):
                yield ids[own], labelled
