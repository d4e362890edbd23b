"""Turns the loss in a run's record into the objective with which the run's rows are differentiated."""

from dataclasses import dataclass, replace

from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.declare import flag
from gradattr.errors import GradattrError
from gradattr.gradients.objectives import PREFERENCE_LOSSES
from gradattr.training.record.run_record import RunRecord
from gradattr.utils.console import note


@dataclass(frozen=True, kw_only=True)
class RecordedObjective(ObjectiveOptions):
    """The loss of a recorded run, which has settings that no flag gives."""

    label_smoothing: float = 0.0
    preference_losses: tuple[tuple[str, float], ...] = (("sigmoid", 1.0),)  # TRL's name and the weight of each


def recorded_objective(spec: GradientSpec, record: RunRecord) -> ObjectiveOptions:
    """Return the loss of a version 2 record. If it is not supported, the user must name one to use instead."""
    loss, requested = record.loss, spec.objective
    unsupported = unsupported_loss(record)
    if unsupported or spec.loss_fn:
        if spec.like is None and "objective" not in spec.given and not spec.loss_fn:
            raise GradattrError(
                f"{record.run} was trained with {unsupported}, which gradattr cannot "
                "differentiate. To follow it with another loss in its place, name that with --objective."
            )
        return requested
    objective = RecordedObjective(label_smoothing=loss.get("label_smoothing") or 0.0)
    if loss["kind"] == "dpo":
        objective = replace(
            objective,
            objective="dpo",
            beta=loss["beta"],
            reference=str(record.reference) if record.reference else None,
            preference_losses=tuple((name, weight) for name, weight in _weighted_losses(record) if name != "sft"),
        )
    for key in sorted(spec.given & {"objective", "beta"}):
        if getattr(requested, key) != getattr(objective, key):
            raise GradattrError(
                f"{flag(key)} {getattr(requested, key)} is not what {record.run} was trained with, which is "
                f"{getattr(objective, key)}. Leave it out. For the targets, use {flag('target_' + key)}."
            )
    if "reference" in spec.given:
        note(f"The rows are compared with the reference that {record.run} recorded, so --reference is not needed.")
    return objective


def unsupported_loss(record: RunRecord) -> str | None:
    """Return words that name the run's loss if gradattr cannot differentiate it, and otherwise None."""
    if record.loss["kind"] == "unknown":
        return record.loss["name"]
    names = (name for name, _ in _weighted_losses(record) if name not in (*PREFERENCE_LOSSES, "sft"))
    return next((f"DPO's loss_type {name}" for name in names), None)


def supervised_weight(record: RunRecord) -> float:
    """Return the weight of the chosen reply's cross-entropy (TRL's loss type `sft`) in a mix of DPO losses."""
    return sum(weight for name, weight in _weighted_losses(record) if name == "sft")


def _weighted_losses(record: RunRecord) -> list[tuple[str, float]]:
    types = record.loss.get("loss_type", ())
    return list(zip(types, record.loss.get("loss_weights") or [1.0] * len(types), strict=True))
