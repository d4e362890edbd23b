"""Compares headers, to decide whether two stores can be scored against each other, and whether a run may resume one.

The functions that end in `differences` return lines for an error message. No lines means that nothing differs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from gradattr.config.collect import FITTED_TRANSFORMS, LINEAR_TRANSFORMS, TRANSFORMS, target_transform
from gradattr.errors import GradattrError
from gradattr.store.header import MAX_LISTED, Checkpoint, Header, Probe
from gradattr.store.serialization import digest
from gradattr.store.shard_folder import Manifest
from gradattr.utils.console import format_count
from gradattr.utils.text import format_setting

# The first release hashed some weights after rounding them, and missed the RoPE settings in a multimodal model's
# `text_config`. For such models, `header.settings[ALIASES]` maps each fingerprint, and the key "variant", to what that
# release would have recorded, so that its stores still match the same model.
ALIASES = "aliases"
# The last digits of a float32 result depend on the number of threads. One rounding step in half precision is far more.
_PROBE_TOLERANCE = 3e-5


class NotComparable(GradattrError):
    """Inner products between two stores would mean nothing. `differences` is the message without the remedy."""

    def __init__(self, train_name: str, target_name: str, lines: list[str], hint: str = "") -> None:
        self.differences = "\n".join([f"{train_name} and {target_name} cannot be compared:", *lines])
        remedy = f"Collect matching targets with: gradattr collect --like {train_name} --data TARGETS --out NEW.npy"
        super().__init__(f"{self.differences}\n{hint}{remedy}")


def check_comparable(train: Header, target: Header, train_name: str, target_name: str) -> list[int]:
    """Raise `NotComparable` unless the two stores' vectors are in the same space.

    Returns, for each checkpoint of the training store, the index of the same checkpoint in the target store.
    """
    train = _with_fingerprints_of(train, target)
    target = _with_fingerprints_of(target, train)
    target_indices = _pair_checkpoints(train, target, train_name, target_name)
    for checkpoint, target_index in zip(train.checkpoints, target_indices, strict=True):
        single_train = replace(train, checkpoints=(checkpoint,))
        single_target = replace(target, checkpoints=(target.checkpoints[target_index],))
        _check_same_space(single_train, single_target, train_name, target_name)
    if lines := _vocabulary_differences(train.tokenizer or {}, target.tokenizer or {}):
        raise NotComparable(train_name, target_name, lines)
    return target_indices


def comparison_notes(train: Header, target: Header, train_name: str, target_name: str) -> list[str]:
    """Return warnings about differences that allow a comparison, but that the user may not intend."""
    if not (train.tokenizer and target.tokenizer):
        return []
    if train.tokenizer["fingerprint"] != target.tokenizer["fingerprint"]:
        return [f"{target_name} was made with another chat template or tokenizer than {train_name}."]
    train_format, target_format = (
        header.data.get("token_options", {}).get("chat_format") for header in (train, target)
    )
    if train_format != target_format:
        return [f"{target_name} was made with another chat template (--chat-format) than {train_name}."]
    return []


def resume_key(header: Header) -> dict[str, Any]:
    """Return all the settings that must stay the same within one store.

    Shards carry a digest of the result, so its keys are part of the file format and must not be renamed.
    """
    later_checkpoints = {
        f"checkpoint {index}": [checkpoint.weights, checkpoint.adapter, checkpoint.optimizer, checkpoint.variant]
        for index, checkpoint in enumerate(header.checkpoints[1:], 1)
    }
    return {
        **later_checkpoints,
        **header.fixed,
        **_comparison_key(header),
        "--proj-dim": list(header.projection.dims),
        "projection layouts": list(header.projection.layouts),
        "--transform": header.transform,
        "optimizer state": header.checkpoints[0].optimizer,
        "--store-dtype": header.number_format,
        "tokenizer": header.tokenizer and header.tokenizer.get("fingerprint"),
    }


def resume_digest(header: Header, attachments_digest: str | None) -> str:
    # Unset values are left out, so that an option added later does not change the digest of older stores.
    settings = {name: value for name, value in resume_key(header).items() if value is not None}
    return digest([settings, attachments_digest])


def resume_differences(stored: Manifest, current: Manifest, store_name: str) -> list[str]:
    """List the settings that keep the current run from resuming a store."""
    stored_key = resume_key(stored.header) | {"attachments": stored.attachments}
    current_key = resume_key(current.header) | {"attachments": current.attachments}
    if lines := differences(stored_key, current_key, store_name, "this run", (stored.header, current.header)):
        return lines
    before, now = stored.header.checkpoints[0].probe, current.header.checkpoints[0].probe
    runs_user_code = now and now.rows and (now.config["hooks"] or current.header.fixed.get("loss_fn"))
    if runs_user_code and not (before and before.rows):
        return [f"  model's probe: {store_name} has no record of what the model's hooks or the loss_fn computed"]
    return header_probe_differences(stored.header, current.header, store_name, "this run", resuming=True)


def header_probe_differences(
    left: Header, right: Header, left_name: str, right_name: str, *, resuming: bool = False
) -> list[str]:
    """Compare the probes of two headers that have the same weights, up to the first checkpoint that differs."""
    for first, second in zip(left.checkpoints, right.checkpoints, strict=True):
        if lines := probe_differences(first.probe, second.probe, left_name, right_name, resuming=resuming):
            return lines
    return []


def probe_differences(
    left: Probe | None, right: Probe | None, left_name: str, right_name: str, *, resuming: bool = False
) -> list[str]:
    """Decide whether two models with the same weights are the same model. Stores of release 0.1.0 have no probe.

    Their configs must be equal. If either is live, so must their results for fixed tokens. When `resuming`, both
    have the same data and loss, so the config of the --reference model and the results of the probed rows count too.
    """
    if left is None or right is None:
        return []
    compares_rows = bool(resuming and left.rows and right.rows)
    left_config, right_config = (probe.config | {"pad_token_id": probe.padding} for probe in (left, right))
    keys = left_config.keys() | right_config.keys()
    if left.transformers != right.transformers:  # a later version may have added settings
        keys = left_config.keys() & right_config.keys()
    if compares_rows:  # the rows show whether a hook that was added or removed has changed anything
        keys.discard("hooks")
    settings = {f"model's {key}": (left_config.get(key), right_config.get(key)) for key in keys}
    if resuming and left.reference_config and right.reference_config:
        for key in left.reference_config.keys() & right.reference_config.keys():
            settings[f"reference model's {key}"] = left.reference_config[key], right.reference_config[key]
    lines = [
        f"  {name}: {format_setting(first)} in {left_name}, but {format_setting(second)} in {right_name}"
        for name, (first, second) in sorted(settings.items())
        if first != second
    ]
    if lines:
        return lines[:MAX_LISTED]

    # Results from different devices or precisions never match, so weights and config have to be enough to compare
    # such stores. Hooks are the exception, because only the results show what they do.
    same_environment = left.environment == right.environment
    compares_tokens = (left.live or right.live) and (resuming or same_environment or left.config["hooks"])
    if (compares_tokens and not _same_token_results(left, right)) or (compares_rows and not _same_rows(left, right)):
        cause = "A hook, a module, the attention kernel or a loss_fn has changed"
        if left.environment and right.environment and not same_environment:
            cause = f"One ran in {left.environment}, and the other in {right.environment}"
        return [f"  model's probe: the same tokens gave different results in {left_name} and {right_name}. {cause}"]
    return []


def differences(
    left: dict[str, Any], right: dict[str, Any], left_name: str, right_name: str, headers: tuple[Header, Header]
) -> list[str]:
    """Return a line with both values for each setting that differs. `headers` are those that the settings came from."""
    keys = [key for key in left | right if left.get(key) != right.get(key)]
    if {"parameters", "--proj-dim", "--projector"} & set(keys):
        keys = [key for key in keys if "layout" not in key]  # a different layout is then only a consequence
    fitted_transforms = [header.transform for header in headers if header.transform in FITTED_TRANSFORMS]
    lines = []
    for key in keys:
        left_text, right_text = format_setting(left.get(key)), format_setting(right.get(key))
        if key == "parameters":
            left_text, right_text = _describe_parameters(*headers)
        elif key == "weights":
            left_text += f" ({headers[0].checkpoints[0].name})"
            right_text += f" ({headers[1].checkpoints[0].name})"
        elif key == "optimizer state" and fitted_transforms:
            key = f"fit of {fitted_transforms[0]}"  # a fit's digest is stored in the optimizer's field
        lines.append(f"  {key}: {left_text} in {left_name}, but {right_text} in {right_name}")
    return lines


def match_recorded_fingerprints(
    checkpoint: Checkpoint, aliases: Mapping[str, Any], headers: Sequence[Header]
) -> Checkpoint:
    """Replace each of the checkpoint's fingerprints by its alias (see `ALIASES`), if that is what the headers use."""
    changes = {}
    for field in ("weights", "adapter", "variant"):
        value = getattr(checkpoint, field)
        alias = aliases.get("variant" if field == "variant" else value, value)
        for header in headers:
            recorded = [getattr(other, field) for other in header.checkpoints]
            if value in recorded:
                break
            if alias in recorded:
                changes[field] = alias
                break
    return replace(checkpoint, **changes)


def _with_fingerprints_of(header: Header, other: Header) -> Header:
    aliases = header.settings.get(ALIASES, {})
    checkpoints = tuple(match_recorded_fingerprints(checkpoint, aliases, [other]) for checkpoint in header.checkpoints)
    return replace(header, checkpoints=checkpoints)


def _pair_checkpoints(train: Header, target: Header, train_name: str, target_name: str) -> list[int]:
    if len(train.checkpoints) == len(target.checkpoints) == 1:
        return [0]
    uses_optimizer = train.transform == target.transform and train.transform in LINEAR_TRANSFORMS

    def identity(checkpoint: Checkpoint) -> tuple[str | None, ...]:
        return checkpoint.weights, checkpoint.adapter, checkpoint.optimizer if uses_optimizer else None

    lines = []
    for header, name, other, other_name in [
        (train, train_name, target, target_name),
        (target, target_name, train, train_name),
    ]:
        for checkpoint in header.checkpoints:
            if identity(checkpoint) not in map(identity, other.checkpoints):
                fingerprints = ", ".join(filter(None, identity(checkpoint)))
                lines.append(f"  checkpoint {checkpoint.name} ({fingerprints}) is in {name}, but not in {other_name}")
    if lines:
        raise NotComparable(train_name, target_name, lines)
    target_identities = [identity(checkpoint) for checkpoint in target.checkpoints]
    return [target_identities.index(identity(checkpoint)) for checkpoint in train.checkpoints]


def _check_same_space(train: Header, target: Header, train_name: str, target_name: str) -> None:
    """Compare two headers that have one checkpoint each."""
    shared_dims = sorted(set(train.projection.dims) & set(target.projection.dims))
    transforms_match = train.transform in TRANSFORMS and target_transform(train.transform) == target.transform

    def settings(header: Header) -> dict[str, Any]:
        key = _comparison_key(header)
        if not shared_dims:
            key["--proj-dim"] = list(header.projection.dims)
        for dim in shared_dims:
            key[f"layout of dimension {dim}"] = header.projection.layouts[header.projection.dims.index(dim)]
        if transforms_match and header.transform in LINEAR_TRANSFORMS:
            key["optimizer state"] = header.checkpoints[0].optimizer
        return key

    lines = differences(settings(train), settings(target), train_name, target_name, (train, target))
    if not transforms_match:
        lines.append(f"  --transform: {train.transform} in {train_name}, and {target.transform} in {target_name}")
        hint = (
            f"Name the training store first. If its transform is linear ({', '.join(LINEAR_TRANSFORMS)}), the targets "
            "need the same transform, and otherwise they need none.\n"
        )
        raise NotComparable(train_name, target_name, lines, hint)
    lines = lines or header_probe_differences(train, target, train_name, target_name)
    if lines:
        raise NotComparable(train_name, target_name, lines)


def _comparison_key(header: Header) -> dict[str, Any]:
    """Return the settings that must be equal both to compare two stores and to resume one."""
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


def _vocabulary_differences(train: Mapping[str, Any], target: Mapping[str, Any]) -> list[str]:
    """Compare two tokenizers. A token that only one has added, as for padding, changes no other id and is allowed."""
    if "vocabulary" not in train or "vocabulary" not in target:
        return []
    if train["vocabulary"] != target["vocabulary"]:
        return ["  --tokenizer: their vocabularies differ, so the same text has other token ids"]
    for token, train_id in train["added"].items():
        target_id = target["added"].get(token, train_id)
        if target_id != train_id:
            return [
                f"  --tokenizer: the token {token!r:.80} has the id {train_id} in one, but {target_id} in the other"
            ]
    return []


def _same_token_results(left: Probe, right: Probe) -> bool:
    if left.gradient and right.gradient and not _is_close(left.gradient, right.gradient):
        return False
    return all(map(_is_close, left.logits, right.logits))


def _same_rows(left: Probe, right: Probe) -> bool:
    """Compare each probed row's loss, which is its first number, and then its gradient."""
    left_rows, right_rows = left.rows or {}, right.rows or {}
    return left_rows.keys() == right_rows.keys() and all(
        _is_close(numbers[:1], right_rows[row][:1]) and _is_close(numbers[1:], right_rows[row][1:])
        for row, numbers in left_rows.items()
    )


def _is_close(left: list[float], right: list[float]) -> bool:
    if len(left) != len(right):
        return False
    return bool(np.linalg.norm(np.subtract(left, right)) <= _PROBE_TOLERANCE * np.linalg.norm(left))


def _describe_parameters(left: Header, right: Header) -> list[str]:
    """Describe each header's parameters by their number, and the first one that differs."""
    first_difference = next(pair for pair in zip_longest(left.parameters, right.parameters) if pair[0] != pair[1])
    texts = []
    for header, parameter in zip((left, right), first_difference, strict=True):
        example = f" (with {parameter[0]} {list(parameter[1])})" if parameter else ""
        texts.append(format_count(len(header.parameters), "tensor") + example)
    return texts
