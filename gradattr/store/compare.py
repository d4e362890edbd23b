"""When two stores can be scored against each other, and when a run may continue a store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from gradattr.config.collect import FITTED_TRANSFORMS, LINEAR_TRANSFORMS, TRANSFORMS, target_transform
from gradattr.errors import GradattrError
from gradattr.store.directory import Manifest
from gradattr.store.header import Checkpoint, Header
from gradattr.store.probe import probe_differences, resume_probe_differences
from gradattr.store.serialization import digest
from gradattr.utils.console import format_count
from gradattr.utils.text import shown_value

# The first release hashed some weights after rounding them, and missed the RoPE settings in a multimodal model's
# `text_config`. Where that makes a difference, this key of a header's settings maps each fingerprint, and "variant",
# to what it would have recorded, so that its stores go on matching the same model.
ALIASES = "aliases"


class NotComparable(GradattrError):
    def __init__(self, train_name: str, target_name: str, lines: list[str], remedy: str) -> None:
        self.differences = "\n".join([f"{train_name} and {target_name} cannot be compared:", *lines])
        super().__init__(f"{self.differences}\n{remedy}")


def require_comparable(train_header: Header, target_header: Header, train_name: str, target_name: str) -> list[int]:
    """Refuse two stores whose inner products would mean nothing.

    Gives, for each checkpoint of the training rows, the index of the same checkpoint among the target's.
    """
    train_header, target_header = reconciled(train_header, target_header)
    partners = _partners(train_header, target_header, train_name, target_name)
    for checkpoint, partner in zip(train_header.checkpoints, partners, strict=True):
        train = replace(train_header, checkpoints=(checkpoint,))
        target = replace(target_header, checkpoints=(target_header.checkpoints[partner],))
        _require_same_space(train, target, train_name, target_name)
    if line := _vocabulary_difference(train_header.tokenizer or {}, target_header.tokenizer or {}):
        raise NotComparable(train_name, target_name, [f"  --tokenizer: {line}"], _like(train_name))
    return partners


def comparison_notes(train: Header, target: Header, train_name: str, target_name: str) -> list[str]:
    """What differs between two stores that can be compared, and may not be meant to."""
    notes = []
    formats = [header.data.get("token_options", {}).get("chat_format") for header in (train, target)]
    if train.tokenizer and target.tokenizer:
        if train.tokenizer["fingerprint"] != target.tokenizer["fingerprint"]:
            notes.append(f"{target_name} was made with another chat template or tokenizer than {train_name}.")
        elif formats[0] != formats[1]:
            notes.append(f"{target_name} was made with another chat template (--chat-format) than {train_name}.")
    return notes


def _vocabulary_difference(train: Mapping[str, Any], target: Mapping[str, Any]) -> str | None:
    """Tokens that only one side has added, as for padding, change no other's id."""
    if "vocabulary" not in train or "vocabulary" not in target:
        return None
    if train["vocabulary"] != target["vocabulary"]:
        return "their vocabularies differ, so the same text has other token ids"
    for token, number in train["added"].items():
        if target["added"].get(token, number) != number:
            return f"the token {token!r:.80} has the id {number} in one vocabulary, but {target['added'][token]}"
    return None


def _partners(train: Header, target: Header, train_name: str, target_name: str) -> list[int]:
    if len(train.checkpoints) == len(target.checkpoints) == 1:
        return [0]
    scaled = train.transform == target.transform and train.transform in LINEAR_TRANSFORMS

    def identity(checkpoint: Checkpoint) -> tuple[str | None, ...]:
        return checkpoint.weights, checkpoint.adapter, checkpoint.optimizer if scaled else None

    held = [list(map(identity, header.checkpoints)) for header in (train, target)]
    sides = ((train, held[1], train_name, target_name), (target, held[0], target_name, train_name))
    lines = [
        f"  checkpoint {item.name} ({', '.join(filter(None, identity(item)))}) is in {name}, but not in {other_name}"
        for header, others, name, other_name in sides
        for item in header.checkpoints
        if identity(item) not in others
    ]
    if lines:
        raise NotComparable(train_name, target_name, lines, _like(train_name))
    return [held[1].index(item) for item in held[0]]


def _like(train_name: str) -> str:
    return f"Collect targets that fit with: gradattr collect --like {train_name} --data TARGETS --out NEW.npy"


def _require_same_space(train_header: Header, target_header: Header, train_name: str, target_name: str) -> None:
    train, target = _comparable_key(train_header), _comparable_key(target_header)
    layouts = [dict(zip(h.projection.dims, h.projection.layouts, strict=True)) for h in (train_header, target_header)]
    shared = layouts[0].keys() & layouts[1].keys()
    for key, header, layout in zip((train, target), (train_header, target_header), layouts, strict=True):
        if not shared:
            key["--proj-dim"] = list(layout)
        key |= {f"layout of dimension {dim}": layout[dim] for dim in sorted(shared)}
        if (
            train_header.transform not in TRANSFORMS
            or target_transform(train_header.transform) != target_header.transform
        ):
            key["--transform"] = header.transform
        elif header.transform in LINEAR_TRANSFORMS:
            key["optimizer state"] = header.checkpoints[0].optimizer

    lines = differences(train, target, train_name, target_name, (train_header, target_header))
    if train_header.transform == target_header.transform and "--transform" in train:
        lines.append(f"  --transform: {train_header.transform} in {train_name}, and also in {target_name}")
    lines = lines or logit_differences(train_header, target_header, train_name, target_name)
    if not lines:
        return
    remedy = _like(train_name)
    if "--transform" in train:
        remedy = (
            f"Training rows come first. Those of a linear transform ({', '.join(LINEAR_TRANSFORMS)}) take targets "
            f"of the same, and all others take plain targets.\n{remedy}"
        )
    raise NotComparable(train_name, target_name, lines, remedy)


def resume_key(header: Header) -> dict[str, Any]:
    """Everything but the rows themselves that must stay the same within one store.

    Shards carry a digest of this, so its names are part of the format.
    """
    later = {
        f"checkpoint {at}": [item.weights, item.adapter, item.optimizer, item.variant]
        for at, item in enumerate(header.checkpoints[1:], 1)
    }
    return {
        **later,
        **header.fixed,
        **_comparable_key(header),
        "--proj-dim": list(header.projection.dims),
        "projection layouts": list(header.projection.layouts),
        "--transform": header.transform,
        "optimizer state": header.checkpoints[0].optimizer,
        "--store-dtype": header.number_format,
        "tokenizer": header.tokenizer and header.tokenizer.get("fingerprint"),
    }


def resume_digest(header: Header, attachments: str | None) -> str:
    # Unset values are left out, so that an option added later does not change the digest of older stores.
    return digest([{name: value for name, value in resume_key(header).items() if value is not None}, attachments])


def resume_differences(stored: Manifest, wanted: Manifest, name: str) -> list[str]:
    """The settings that keep a run from going on with the result that is stored under this name."""
    keys = [resume_key(item.header) | {"attachments": item.attachments} for item in (stored, wanted)]
    headers = stored.header, wanted.header
    if lines := differences(keys[0], keys[1], name, "this run", headers):
        return lines
    loss_fn = bool(wanted.header.fixed.get("loss_fn"))
    for before, now in zip(stored.header.checkpoints, wanted.header.checkpoints, strict=True):
        if lines := resume_probe_differences(before.probe, now.probe, name, loss_fn=loss_fn):
            return lines
    return []


def logit_differences(left: Header, right: Header, left_name: str, right_name: str) -> list[str]:
    """For headers with the same weights. Of a series, the first checkpoint that differs is enough."""
    for ours, theirs in zip(left.checkpoints, right.checkpoints, strict=True):
        if lines := probe_differences(ours.probe, theirs.probe, left_name, right_name):
            return lines
    return []


def differences(
    left: dict[str, Any], right: dict[str, Any], left_name: str, right_name: str, headers: tuple[Header, Header]
) -> list[str]:
    """One line, with both values, for each key that differs."""
    keys = [key for key in left | right if left.get(key) != right.get(key)]
    if {"parameters", "--proj-dim", "--projector"} & set(keys):
        keys = [key for key in keys if "layout" not in key]  # layouts only follow from those
    fitted = [header.transform for header in headers if header.transform in FITTED_TRANSFORMS]
    lines = []
    for key in keys:
        shown = [shown_value(left.get(key)), shown_value(right.get(key))]
        if key == "parameters":
            shown = _parameter_difference(*headers)
        elif key == "weights":
            shown = [f"{value} ({header.checkpoints[0].name})" for value, header in zip(shown, headers, strict=True)]
        elif key == "optimizer state" and fitted:
            key = f"fit of {fitted[0]}"  # which is kept in that place
        lines.append(f"  {key}: {shown[0]} in {left_name}, but {shown[1]} in {right_name}")
    return lines


def _comparable_key(header: Header) -> dict[str, Any]:
    checkpoint, projection = header.checkpoints[0], header.projection
    return {
        "--features": header.features,
        "weights": checkpoint.weights,
        "adapter": checkpoint.adapter,
        **{f"model's {name}": value for name, value in checkpoint.variant.items()},
        "parameters": header.parameters,
        "--projector": projection.kind,
        "projector version": projection.version,
        "--seed": None if projection.kind == "none" else projection.seed,
    }


def _parameter_difference(left: Header, right: Header) -> list[str]:
    first = next(pair for pair in zip_longest(left.parameters, right.parameters) if pair[0] != pair[1])
    return [
        format_count(len(header.parameters), "tensor") + (f" (with {item[0]} {list(item[1])})" if item else "")
        for header, item in zip((left, right), first, strict=True)
    ]


def as_recorded(checkpoint: Checkpoint, aliases: Mapping[str, Any], headers: Sequence[Header]) -> Checkpoint:
    """The checkpoint under whichever of its fingerprints the first header that has one of them uses."""
    chosen = {}
    for key in ("weights", "adapter", "variant"):
        own = getattr(checkpoint, key)
        alias = aliases.get("variant" if key == "variant" else own, own)
        held = ([getattr(item, key) for item in header.checkpoints] for header in headers)
        chosen[key] = next((value for values in held for value in (own, alias) if value in values), own)
    return replace(checkpoint, **chosen)


def reconciled(left: Header, right: Header) -> tuple[Header, Header]:
    def as_in(header: Header, other: Header) -> Header:
        aliases = header.settings.get(ALIASES, {})
        return replace(header, checkpoints=tuple(as_recorded(item, aliases, [other]) for item in header.checkpoints))

    left = as_in(left, right)
    return left, as_in(right, left)
