"""Opens a session, which is a store with its model loaded, and uses one to explain rows.

This is the logic of `gradattr.session` and `gradattr explain`. Both also take the folder of a trace.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradattr.attribution.aggregation import target_set_weights
from gradattr.attribution.from_stores.open_stores import holds_gradients, open_stores
from gradattr.attribution.scores import Scores, open_scores
from gradattr.collection.spec import GradientSpec, is_adapter
from gradattr.config.collect import LINEAR_TRANSFORMS, OPTIMIZER_TRANSFORMS, WorkOptions
from gradattr.config.declare import flag, keys, parse, parse_subset, validate_options
from gradattr.config.model import ModelOptions
from gradattr.config.score import SessionOptions
from gradattr.config.trace import ExplainOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.reader import open_store, read_header
from gradattr.utils.console import note
from gradattr.utils.outputs import check_output, output_file
from gradattr.workflows.trace.stores import Collect, collect_missing_stores
from gradattr.workflows.trace.trace_folder import SCORES, SIDES, STORE, TOKENS, TraceFolder

if TYPE_CHECKING:
    from gradattr.attribution.explain.explanation import Explanations
    from gradattr.attribution.explain.session import Session

# A store keeps what it needs to repeat a linear transform. These others need the optimizer's moments again.
_NEED_OPTIMIZER_STATE = [name for name in OPTIMIZER_TRANSFORMS if name not in LINEAR_TRANSFORMS]
_DEFAULT_ROWS = 3
# With any other option of `explain`, the token scores that a trace saved are not the ones that were asked for.
_FIT_SAVED_TOKENS = {"row", "by", "out", "overwrite", "tokenizer", "data"}


def open_session(train: Any, keywords: dict[str, Any], collect: Collect) -> "Session":
    """Open the store `train` and load its model. `keywords` are options of `SessionOptions`."""
    keywords = validate_options(SessionOptions, keywords)
    if folder := _as_trace_folder(train):
        collect_missing_stores(collect, folder, keywords)
        train = folder.folder / STORE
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


def explain_in_session(
    train: Any, targets: Sequence[Any], keywords: dict[str, Any], collect: Collect
) -> "Explanations":
    """Explain rows of a store or of a trace's folder. `keywords` holds only the options that the user set."""
    options = parse(ExplainOptions, keywords)
    if options.prompt is not None or options.reply is not None:
        if options.prompt is None or options.reply is None or targets:
            raise GradattrError("Give either --prompt and --reply, or a TARGET.")
        targets = [{"prompt": options.prompt, "completion": options.reply}]

    if options.out:
        check_output(as_path(options.out), overwrite=options.overwrite)
    folder = _as_trace_folder(train)
    if folder and not targets:
        explanations = _explain_trace(folder, options, keywords, collect)
    else:
        explanations = _explain_rows(train, targets, options, keywords, collect)
    if options.out:
        with output_file(as_path(options.out), overwrite=options.overwrite) as file:
            file.write(f'<!doctype html>\n<meta charset="utf-8">\n{explanations._repr_html_()}'.encode())
        note(f"Wrote {options.out}.")
    return explanations


def _as_trace_folder(train: Any) -> TraceFolder | None:
    is_trace = isinstance(train, (str, Path)) and (as_path(train) / TraceFolder.RECORD).is_file()
    return TraceFolder(as_path(train)) if is_trace else None


def _explain_rows(
    train: Any, targets: Sequence[Any], options: ExplainOptions, keywords: dict[str, Any], collect: Collect
) -> "Explanations":
    _check_targets(targets, keywords)
    weights = target_set_weights(options.weights, len(targets))
    with open_session(train, {key: keywords.get(key) for key in keys(SessionOptions)}, collect) as session:
        return session.explain_rows(options.row, list(targets), weights, options.metric or "cosine", options.by)


def _explain_trace(
    folder: TraceFolder, options: ExplainOptions, keywords: dict[str, Any], collect: Collect
) -> "Explanations":
    """Explain rows against the trace's own targets."""
    if not (folder.folder / SCORES).exists():
        raise GradattrError(f"The trace in {folder.folder} has no scores, since it flagged no reply or was stopped.")
    scores = open_scores(folder.folder / SCORES)
    method, rows = scores.source.method, options.row or tuple(item.row for item in scores.top()[:_DEFAULT_ROWS])
    was_unrolled = "stores" in folder.record
    if was_unrolled and options.by == "predicted" and keywords.keys() <= _FIT_SAVED_TOKENS:
        return _read_unrolled_rows(folder, scores, rows, keywords.get("tokenizer"))
    collect_missing_stores(collect, folder, keywords)
    metric: Any = options.metric or ("dot" if was_unrolled else method.metric)
    options = replace(options, row=rows, weights=options.weights or method.weights, metric=metric)
    targets = [folder.folder / side for side in SIDES[: len(method.weights)]]
    return _explain_rows(folder.folder, targets, options, keywords, collect)


def _read_unrolled_rows(folder: TraceFolder, scores: Scores, rows: Sequence[int], tokenizer: Any) -> "Explanations":
    """Show the token scores that the trace saved, which needs only the model's tokenizer."""
    from gradattr.attribution.explain.session_rows import check_has_gradient, parse_row_number
    from gradattr.attribution.token_scores import TokenScoreFile
    from gradattr.models import load_tokenizer
    from gradattr.workflows.trace.saved_tokens import explain_saved_rows

    for row in rows:
        check_has_gradient(scores.source.train, parse_row_number(scores.source.train, row))
    loading = ModelOptions(model=tokenizer) if tokenizer else parse_subset(ModelOptions, folder.record["model"])
    return explain_saved_rows(TokenScoreFile(folder.folder / TOKENS), rows, load_tokenizer(loading))


def _check_targets(targets: Sequence[Any], keywords: dict[str, Any]) -> None:
    if not targets:
        raise GradattrError("There is nothing to explain a row against. Give a TARGET, or --prompt and --reply.")
    target_keys = [key for key in keywords if key.startswith("target_")]
    if target_keys and all(map(holds_gradients, targets)):
        raise GradattrError(
            f"{flag(min(target_keys))} is used only for a TARGET that is data. A store records its own. Remove it."
        )
