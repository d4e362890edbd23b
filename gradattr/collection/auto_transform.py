"""Resolves `collect --transform auto` to the most accurate method that the saved files allow.

For a trained adapter, the order of preference is to follow its recorded run, then to scale by Adam's state, and then
K-FAC. Anything else gets K-FAC.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradattr.collection.follow.followed_model import spec_for_run
from gradattr.collection.spec import GradientSpec
from gradattr.data import Examples, Rows
from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import has_adam_state
from gradattr.models import adapter_weights
from gradattr.store.header import Header
from gradattr.training.matching.rows import RowMatches, match_rows
from gradattr.training.record.training_run import TrainingRun, find_run
from gradattr.utils.console import format_count, note

# Following gives no score to rows that the run never saw, so it must have seen this share. A short warm-up has not.
_MIN_SHARE_SEEN = 0.9


def with_best_transform(
    specs: Sequence[GradientSpec], rows: Rows, examples: Examples, tokenizer: Any, existing: Header | None
) -> tuple[list[GradientSpec], RowMatches | None]:
    """Return the specs with a concrete transform, and the rows' matches in the run's record if that is used.

    `existing` is the header of the store that is being resumed, which keeps the method that it was started with.
    """
    spec, matches = specs[-1], None  # of a series, the last checkpoint decides
    run = _find_model_run(spec)
    state = spec.optimizer_state or spec.loading.adapter
    if run and not has_adam_state(state):
        state = str(run.final)  # an adapter that was saved for inference, beside the checkpoint that it came from
    if existing and existing.settings.get("auto"):
        uses_record = bool(existing.settings.get("recorded_rows"))
        follows, name, reason = "--follow" in existing.fixed, existing.transform, existing.settings["auto"]
    elif not _is_trained_adapter(spec):
        follows, name, reason = False, "kfac", "the gradients are not those of a trained adapter"
        # Whole models are not followed, but their rows still get the run's tokens and loss.
        is_whole_model = spec.gradient.params != "lora" and not spec.loading.adapter
        if is_whole_model and run and run.record and run.record.version > 1:
            matches = match_rows(run.record, run.step, rows, examples, tokenizer)
        uses_record = _saw_most_rows(matches)
    else:
        why_not_followed = "no record of its run was found"
        if spec.checkpoints:
            why_not_followed = "each checkpoint is collected by itself"
        elif run and run.record:
            matches = match_rows(run.record, run.step, rows, examples, tokenizer)
            why_not_followed = (
                f"its recorded run saw only {matches.seen.sum():,} of these {format_count(matches.usable, 'row')}"
            )
        follows, uses_record = _saw_most_rows(matches), False
        if follows:
            name, reason = "adam-scale", "the adapter's run was recorded"
        elif has_adam_state(state) and all(has_adam_state(earlier.loading.adapter) for earlier in specs[:-1]):
            name, reason = "adam-scale", f"the adapter has Adam's state, and {why_not_followed}"
        else:
            name, reason = "kfac", f"the adapter has no state saved by Adam, and {why_not_followed}"
    if follows and run:
        note(f"--transform auto takes --follow {run.folder}, since {reason}.")
        return [spec_for_run(replace(spec, follow=str(run.folder), auto=reason))], matches
    if name == "kfac" and "optimizer_state" in spec.given:
        raise GradattrError(f"--transform auto takes kfac, since {reason}, and kfac does not use --optimizer-state.")
    note(f"--transform auto takes {name}, since {reason}.")
    state = state if name == "adam-scale" and not spec.checkpoints else None
    gradient = replace(spec.gradient, transform=name)
    chosen = [
        replace(checkpoint_spec, gradient=gradient, optimizer_state=state, auto=reason) for checkpoint_spec in specs
    ]
    if uses_record and run:
        note(f"The rows take their tokens, labels and loss from the record of {run.folder}.")
        return [replace(chosen[0], record=run.record, uses_recorded_rows=True)], matches
    return chosen, None


def _saw_most_rows(matches: RowMatches | None) -> bool:
    return matches is not None and matches.seen.sum() >= max(1, _MIN_SHARE_SEEN * matches.usable)


def _is_trained_adapter(spec: GradientSpec) -> bool:
    model, params = spec.loading.model, spec.gradient.params
    adapted = spec.loading.adapter is not None if isinstance(model, str) else bool(adapter_weights(model))
    return adapted and "lora" in (params or "lora")


def _find_model_run(spec: GradientSpec) -> TrainingRun | None:
    """Find the training run that the model's folder belongs to, up to the checkpoint with the model's weights."""
    model_path = spec.loading.adapter or spec.loading.model
    if (
        not isinstance(model_path, str)
        or not Path(model_path).is_dir()
        or spec.checkpoints
        or spec.optimizer_state is not None
    ):
        return None
    return find_run(model_path)
