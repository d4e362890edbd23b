"""Opens a session, which is a store with its model loaded, and uses one to explain rows.

This is the logic of `gradattr.session` and `gradattr explain`. `gradattr trace` also opens a session for its report.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradattr.attribution.aggregation import target_set_weights
from gradattr.attribution.from_stores.open_stores import holds_gradients, open_stores
from gradattr.attribution.scores import open_scores
from gradattr.collection.spec import GradientSpec, is_adapter
from gradattr.config.collect import LINEAR_TRANSFORMS, OPTIMIZER_TRANSFORMS, WorkOptions
from gradattr.config.declare import flag, keys, parse, parse_subset, validate_options
from gradattr.config.score import SessionOptions
from gradattr.config.trace import ExplainOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.reader import open_store, read_header
from gradattr.utils.console import note
from gradattr.utils.outputs import check_output, output_file
from gradattr.workflows.trace.trace_folder import SCORES, SIDES, STORE, TraceFolder

if TYPE_CHECKING:
    from gradattr.attribution.explain.explanation import Explanations
    from gradattr.attribution.explain.session import Session

# A store keeps what it needs to repeat a linear transform. These others need the optimizer's moments again.
_NEED_OPTIMIZER_STATE = [name for name in OPTIMIZER_TRANSFORMS if name not in LINEAR_TRANSFORMS]


def open_session(train: Any, keywords: dict[str, Any]) -> "Session":
    """Open the store `train` and load its model. `keywords` are options of `SessionOptions`."""
    keywords = validate_options(SessionOptions, keywords)
    store = open_store(train)
    header = read_header(store)
    if len(header.checkpoints) > 1:
        raise GradattrError(
            f"{store.path} holds {len(header.checkpoints)} checkpoints, and a session keeps one model loaded. "
            "Give it one of them: open_store(TRAIN).checkpoint(-1)."
        )
    if header.settings.get("checkpoints") and not keywords.keys() & {"model", "adapter"}:
        checkpoint = header.checkpoints[0].name
        keywords["adapter" if is_adapter(Path(checkpoint)) else "model"] = checkpoint
    if "optimizer_state" in keywords and header.transform not in _NEED_OPTIMIZER_STATE:
        raise GradattrError(
            f"optimizer_state is needed only for {' and '.join(_NEED_OPTIMIZER_STATE)}, not for {store.path}. Drop it."
        )
    options = parse(SessionOptions, keywords)
    inputs = open_stores(store, (), options.proj_dim)
    overrides = {
        key: value
        for key, value in keywords.items()
        if key not in ("data", "proj_dim") and not key.startswith("target_")
    }
    spec = GradientSpec.from_store(store, overrides)

    # torch takes seconds to import, so that waits until the options and the store have been checked.
    from gradattr.attribution.explain.session import Session

    return Session(spec, parse_subset(WorkOptions, overrides), inputs, options)


def explain_in_session(train: Any, targets: Sequence[Any], keywords: dict[str, Any]) -> "Explanations":
    """Explain rows of a store or of a trace's folder. `keywords` holds only the options that the user set."""
    options = parse(ExplainOptions, keywords)
    weights = options.weights
    metric: str | None = options.metric
    if options.prompt is not None or options.reply is not None:
        if options.prompt is None or options.reply is None or targets:
            raise GradattrError("Give either --prompt and --reply, or a TARGET.")
        targets = [{"prompt": options.prompt, "completion": options.reply}]

    if isinstance(train, (str, Path)) and (as_path(train) / TraceFolder.RECORD).is_file():
        folder = as_path(train)
        train = folder / STORE
        if not targets:
            if not (folder / SCORES).exists():
                raise GradattrError(f"The trace in {folder} has no scores, since it flagged no reply or was stopped.")
            method = open_scores(folder / SCORES).source.method
            targets = [folder / name for name in SIDES[: len(method.weights)]]
            weights, metric = weights or method.weights, metric or method.metric

    _check_targets(targets, keywords)
    weights = target_set_weights(weights, len(targets))
    if options.out:
        check_output(as_path(options.out), overwrite=options.overwrite)
    with open_session(train, {key: keywords.get(key) for key in keys(SessionOptions)}) as session:
        explanations = session.explain_rows(options.row, list(targets), weights, metric or "cosine", options.by)
    if options.out:
        with output_file(as_path(options.out), overwrite=options.overwrite) as file:
            file.write(f'<!doctype html>\n<meta charset="utf-8">\n{explanations._repr_html_()}'.encode())
        note(f"Wrote {options.out}.")
    return explanations


def _check_targets(targets: Sequence[Any], keywords: dict[str, Any]) -> None:
    if not targets:
        raise GradattrError("There is nothing to explain a row against. Give a TARGET, or --prompt and --reply.")
    target_keys = [key for key in keywords if key.startswith("target_")]
    if target_keys and all(map(holds_gradients, targets)):
        raise GradattrError(
            f"{flag(min(target_keys))} is used only for a TARGET that is data. A store records its own. Remove it."
        )
