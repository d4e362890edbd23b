"""The header that says how a set was collected."""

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
from gradattr.models.fingerprint import combine_digests
from gradattr.models.ranks import Ranks
from gradattr.store import ALIASES, Checkpoint, Header, Projection, resume_key
from gradattr.utils.console import note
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
    """`record` is that of the examples, with the `vocabulary`. `settings` are the options that would collect again."""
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
        checkpoints = [replace(item, optimizer=None) for item in checkpoints]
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
        fixed=fixed | {"--dtype": model.dtype, "loss_fn": _identity(spec.loss_fn)},
    )


def keep_unreached_limit(token_options: dict[str, Any], begun: Header, examples: Examples) -> None:
    """The default --max-length follows the model's context. Another context changes nothing if no row is cut."""
    kept = begun.data.get("token_options", {}).get("max_length")
    if kept in (None, token_options["max_length"]) or examples.count(RowFlag.TRUNCATED):
        return
    if examples.tokens.max() <= kept:
        token_options["max_length"] = kept


def note_kept_rates(out: str, begun: Header, header: Header) -> None:
    """A Trainer's mean rate changes when an earlier checkpoint is deleted, which must not stop a run from resuming."""
    kept, now = ([item.learning_rate for item in own.checkpoints] for own in (begun, header))
    if len(kept) > 1 and resume_key(begun) == resume_key(header) and kept != now:
        note(f"{out} keeps the learning rates {kept}, though the run now gives {now}. See score --checkpoint-weights.")


def projection_of(projectors: Sequence[Projector], seed: int) -> Projection:
    dims, layouts = zip(*((projector.dim, projector.layout) for projector in projectors), strict=True)
    return Projection(projectors[0].KIND, projectors[0].VERSION, seed, dims, layouts)


def require_same_on_all_ranks(ranks: Ranks, header: Header, examples: Examples) -> None:
    own = {
        "rows": xxhash.xxh3_128_hexdigest(examples.hashes.tobytes()),
        "weights or optimizer state": [replace(item, name="") for item in header.checkpoints],
        "settings": (header.parameters, header.projection, header.transform, header.fixed),
    }
    for rank, other in enumerate(shared := ranks.all_gather(own)):
        for what in own:
            if other[what] != shared[0][what]:
                raise GradattrError(f"Rank {rank} has other {what} than rank 0. Give every rank the same, whole.")


def _identity(function: Any) -> str | None:
    """By source where there is one. Changes to what it refers to show when stored rows are computed again."""
    if function is None:
        return None
    try:
        text = inspect.getsource(function)
    except (OSError, TypeError):
        text = ""
    return f"{getattr(function, '__name__', type(function).__name__)} {combine_digests({'source': text})[:12]}"
