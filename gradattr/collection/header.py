"""Builds a store's header, which records how its rows were collected.

Headers are compared to decide whether a run may resume a store, and whether two stores may be scored together.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from gradattr.collection.loaded_model import LoadedModel
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import TRANSFORMS
from gradattr.config.declare import flag
from gradattr.data import Examples, RowFlag
from gradattr.errors import GradattrError
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.fingerprint import combine_digests
from gradattr.store.compare import ALIASES
from gradattr.store.header import Checkpoint, Header, Projection
from projectors import Projector


def make_header(
    spec: GradientSpec,
    model: LoadedModel,
    checkpoints: Sequence[Checkpoint],
    projection: Projection,
    record: Mapping[str, Any],
    settings: Mapping[str, Any],
    objective: Mapping[str, Any],
) -> Header:
    """Build the header of one set.

    `record` describes the examples and their vocabulary. `settings` are the options that would collect the set
    again, and `objective` identifies the loss. The header's `fixed` has the values that must not change when a run
    is resumed.
    """
    gradient, data = spec.gradient, dict(record)
    tokenizer, vocabulary = data.pop("tokenizer"), data.pop("vocabulary", {})
    fixed = {flag(key): value for key, value in data["token_options"].items()}
    fixed |= {flag(key): getattr(gradient, key) for key in TRANSFORMS[gradient.transform].options}
    fixed |= objective
    if spec.followed:
        fixed["--follow"] = spec.followed.identity
    resolved: dict[str, Any] = {"params": model.params, "dtype": model.dtype, "revision": model.revision}
    if spec.auto:
        resolved["auto"] = spec.auto
    if spec.uses_recorded_rows:
        resolved["recorded_rows"] = True
    if spec.cache.aliases:
        resolved[ALIASES] = spec.cache.aliases
    if gradient.transform == "none":
        checkpoints = [replace(checkpoint, optimizer=None) for checkpoint in checkpoints]
    return Header(
        features="hidden-last" if gradient.features == "hidden" else gradient.features,
        checkpoints=tuple(checkpoints),
        parameters=tuple(model.selection.shapes.items()),
        projection=projection,
        transform=gradient.transform,
        number_format=gradient.store_dtype or ("float32" if projection.kind == "none" else "float16"),
        tokenizer=tokenizer and {"fingerprint": tokenizer, **vocabulary},
        data=data,
        settings={**settings, **resolved},
        fixed=fixed | {"--dtype": model.dtype, "loss_fn": _function_fingerprint(spec.loss_fn)},
    )


def keep_stored_max_length(token_options: dict[str, Any], existing: Header, examples: Examples) -> None:
    """Put the existing store's max_length into `token_options`, if neither limit truncates any row.

    The default limit is the model's context length, and a change to that should not stop a run from resuming.
    """
    stored_length = existing.data.get("token_options", {}).get("max_length")
    if stored_length in (None, token_options["max_length"]) or examples.count(RowFlag.TRUNCATED):
        return
    if examples.tokens.max() <= stored_length:
        token_options["max_length"] = stored_length


def projection_of(projectors: Sequence[Projector], seed: int) -> Projection:
    dims = tuple(projector.dim for projector in projectors)
    layouts = tuple(projector.layout for projector in projectors)
    return Projection(projectors[0].KIND, projectors[0].VERSION, seed, dims, layouts)


def check_same_on_all_ranks(ranks: Ranks, header: Header, examples: Examples) -> None:
    """Raise an error if any rank has different rows, weights or settings from the first."""
    local = {
        "rows": xxhash.xxh3_128_hexdigest(examples.hashes.tobytes()),
        "weights or optimizer state": [replace(checkpoint, name="") for checkpoint in header.checkpoints],
        "settings": (header.parameters, header.projection, header.transform, header.fixed),
    }
    by_rank = ranks.all_gather(local)
    for rank, other in enumerate(by_rank):
        for key in local:
            if other[key] != by_rank[0][key]:
                raise GradattrError(
                    f"Rank {rank} has other {key} than rank 0. Give every rank the same model, options and full "
                    "data set, since gradattr divides the rows itself."
                )


def _function_fingerprint(function: Any) -> str | None:
    """Identify a function by its name and source. The probe detects changes to anything that it refers to."""
    if function is None:
        return None
    try:
        text = inspect.getsource(function)
    except (OSError, TypeError):
        text = ""
    return f"{getattr(function, '__name__', type(function).__name__)} {combine_digests({'source': text})[:12]}"
