"""`--transform auto`: the best method that the given files allow."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradattr.collection.checkpoints import following
from gradattr.collection.spec import GradientSpec
from gradattr.data import Examples, Rows
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import has_adam_state
from gradattr.models import adapter_weights
from gradattr.store import Header
from gradattr.training.record.matching import RowMatches, match_rows
from gradattr.training.record.training_run import TrainingRun, find_run
from gradattr.utils.console import format_count, note

# Rows that a run never saw get no score from following it. After a warm-up, that is most of them.
_LEAST_SEEN = 0.9


def with_best_transform(
    specs: Sequence[GradientSpec], rows: Rows, examples: Examples, tokenizer: Any, begun: Header | None
) -> tuple[list[GradientSpec], RowMatches | None]:
    """Also gives the rows' matches with a run whose record is to be used. A store that has begun keeps its method."""
    spec, matches = specs[-1], None
    run = _run_of(spec)
    state = spec.optimizer_state or spec.loading.adapter
    if run and not has_adam_state(state):
        state = str(run.final)  # an adapter that was saved for inference, beside the checkpoint that it came from
    if begun and begun.settings.get("auto"):
        uses_record = bool(begun.settings.get("recorded_rows"))
        follows, name, reason = "--follow" in begun.fixed, begun.transform, begun.settings["auto"]
    elif not _of_trained_adapter(spec):
        follows, name, reason = False, "kfac", "the gradients are not those of a trained adapter"
        # Whole models are not followed, but their rows still get the run's tokens and loss.
        if (
            run
            and run.record
            and run.record.version > 1
            and spec.gradient.params != "lora"
            and not spec.loading.adapter
        ):
            matches = match_rows(run.record, run.step, rows, examples, tokenizer)
        uses_record = _saw_most(matches)
    else:
        unfollowed = "no record of its run was found"
        if spec.checkpoints:
            unfollowed = "each checkpoint is collected by itself"
        elif run and run.record:
            matches = match_rows(run.record, run.step, rows, examples, tokenizer)
            unfollowed = (
                f"its recorded run saw only {matches.seen.sum():,} of these {format_count(matches.usable, 'row')}"
            )
        follows, uses_record = _saw_most(matches), False
        if follows:
            name, reason = "adam-scale", "the adapter's run was recorded"
        elif has_adam_state(state) and all(has_adam_state(own.loading.adapter) for own in specs[:-1]):
            name, reason = "adam-scale", f"the adapter has Adam's state, and {unfollowed}"
        else:
            name, reason = "kfac", f"the adapter has no state of Adam's, and {unfollowed}"
    if follows and run:
        note(f"--transform auto takes --follow {run.folder}, since {reason}.")
        return [following(replace(spec, follow=str(run.folder), auto=reason))], matches
    if name == "kfac" and "optimizer_state" in spec.given:
        raise GradattrError(f"--transform auto takes kfac, since {reason}, and kfac does not use --optimizer-state.")
    note(f"--transform auto takes {name}, since {reason}.")
    state = state if name == "adam-scale" and not spec.checkpoints else None
    gradient = replace(spec.gradient, transform=name)
    chosen = [replace(item, gradient=gradient, optimizer_state=state, auto=reason) for item in specs]
    if uses_record and run:
        note(f"The rows take their tokens, labels and loss from the record of {run.folder}.")
        return [replace(chosen[0], record=run.record, uses_recorded_rows=True)], matches
    return chosen, None


def _saw_most(matches: RowMatches | None) -> bool:
    return matches is not None and matches.seen.sum() >= max(1, _LEAST_SEEN * matches.usable)


def _of_trained_adapter(spec: GradientSpec) -> bool:
    model, params = spec.loading.model, spec.gradient.params
    adapted = spec.loading.adapter is not None if isinstance(model, str) else bool(adapter_weights(model))
    return adapted and "lora" in (params or "lora")


def _run_of(spec: GradientSpec) -> TrainingRun | None:
    """The run in or around the model's folder, up to the checkpoint that has the model's weights."""
    home = spec.loading.adapter or spec.loading.model
    if not isinstance(home, str) or not Path(home).is_dir() or spec.checkpoints or spec.optimizer_state is not None:
        return None
    return find_run(home)
