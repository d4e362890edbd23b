"""The situations in which options apply. An option that is given in any other situation is refused, never ignored.

`tests/config/test_options.py` tries every option in every mode of every command, and fails if one is accepted but has
no effect. The fix is a rule here or, if the command never needs the option, `group(..., without=...)`.
"""

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from gradattr.config.collect import (
    FITTED_TRANSFORMS,
    OPTIMIZER_TRANSFORMS,
    TRANSFORMS,
    CollectOptions,
    DoctorOptions,
    ObjectiveOptions,
)
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import flag, keys
from gradattr.config.judging import JudgeOptions, SamplingOptions
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.config.score import AskOptions, AuditOptions, ExactOptions, ScoreOptions, SelectOptions
from gradattr.config.trace import ExplainOptions, TraceOptions
from gradattr.config.train import EvaluateOptions, RetrainingOptions, TrainOptions
from gradattr.errors import GradattrError


class Rule(NamedTuple):
    """Some options, and the one situation in which they have an effect."""

    options: Iterable[str]
    situation: str  # completes the sentence "--flag is used only ..."
    applies: Callable[[Any], Any]  # receives the command's options and arguments as attributes


def check_options_apply(rules: Iterable[Rule], given: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Raise for the first option in `given` that does not apply. `values` also has those that were not given."""
    situation = SimpleNamespace(**values)
    for rule in rules:
        for key in rule.options:
            # A switch that is turned off asks for nothing.
            if given.get(key) is not None and given[key] is not False and not rule.applies(situation):
                raise GradattrError(f"{flag(key)} is used only {rule.situation}, so it has no effect here. Remove it.")


def _stores_gradients(o: Any) -> bool:
    return o.features == "gradient"


def _has_judge(o: Any) -> bool:
    return any(getattr(o, key) is not None for key in keys(JudgeOptions))


def _transform_rule(name: str) -> Rule:
    situation = f"by --transform {name}, and not with --like, which reuses its store's fit"
    return Rule(TRANSFORMS[name].options, situation, lambda o: o.transform == name and o.like is None)


# `GradientSpec.from_options` applies these, since a store may have filled in values that the user did not give.
GRADIENT_RULES = [
    Rule(
        ["params", "projector", "proj_dim", "seed", "block_size", "plain_autograd", "activation_checkpointing"],
        "for gradients, not for hidden states",
        _stores_gradients,
    ),
    Rule(["proj_dim"], "by --projector sketch and rademacher", lambda o: o.projector != "none"),
    Rule(["block_size"], "by --projector rademacher", lambda o: o.projector == "rademacher"),
    Rule(
        ["seed"],
        "for a projection, a fresh adapter or a fitted transform",
        lambda o: (
            o.projector != "none"
            or (o.params == "lora" and o.adapter is None)
            or o.transform in (*FITTED_TRANSFORMS, "auto")
        ),
    ),
    Rule(
        keys(LoraOptions),
        "for a fresh adapter, which needs --params lora and no --adapter",
        lambda o: o.params == "lora" and o.adapter is None,
    ),
    Rule(
        ["optimizer_state"],
        f"by --transform {', '.join(OPTIMIZER_TRANSFORMS)}",
        lambda o: o.transform in (*OPTIMIZER_TRANSFORMS, "auto"),
    ),
    *map(_transform_rule, FITTED_TRANSFORMS),
]

# `read_request` applies these, once the bundled sample has been filled in.
COLLECT_RULES = [
    Rule(
        [key for key in keys(CollectOptions) if key.startswith("target_")],
        "with --target",
        lambda o: o.target is not None,
    ),
    Rule(
        keys(RowOptions, ObjectiveOptions),
        "for --data (the options for --target begin with --target-)",
        lambda o: o.data is not None,
    ),
]

_OVERWRITE = Rule(["overwrite"], "with --out", lambda o: o.out)
_DAMPING = Rule(["damping"], "by --metric influence and self-influence", lambda o: "influence" in o.metric)
_NEED_TOKENS = ("chunk_length", "span_column", "weight_column")
_READ_BY_BM25 = [key for key in keys(RowOptions) if key not in _NEED_TOKENS]
_READ_BY_BM25 += [f"target_{key}" for key in _READ_BY_BM25]
# The record of a run says how its model was trained, so --unroll takes only these of the options of --exact.
_READ_BY_UNROLL = [
    "batch_tokens",
    "target_memory",
    "plain_autograd",
    "parallel",
    *keys(ModelOptions, RowOptions, TokenOptions),
    *keys(RowOptions, TokenOptions, ObjectiveOptions, prefix="target_"),
]

_SCORE = [
    Rule(["overwrite"], "with --out or --token-scores", lambda o: o.out or o.token_scores),
    Rule(["unroll"], "without --exact", lambda o: not o.exact),
    Rule(["metric"], "without --unroll, whose metric is always dot", lambda o: not o.unroll or o.metric == "dot"),
    Rule(
        ["proj_dim", "checkpoint_weights", "target_data", "weight_column"], "without --unroll", lambda o: not o.unroll
    ),
    Rule(
        ["parallel"],
        "as --parallel ddp, except with --exact and no --token-scores",
        lambda o: o.parallel == "ddp" or (o.exact and not o.token_scores),
    ),
    Rule(["token_scores"], "with --exact or --unroll", lambda o: o.exact or o.unroll),
    _DAMPING,
    Rule(["weights"], "with --aggregate", lambda o: o.aggregate),
    Rule(["group_by"], "by --aggregate group-max", lambda o: o.aggregate == "group-max"),
    Rule(["aggregate"], "by metrics that take a TARGET", lambda o: o.metric not in ("loss", "self-influence")),
    Rule(["target_data"], "with --group-by or --exact", lambda o: o.group_by or o.exact),
    Rule(["proj_dim"], "by metrics that compare gradients", lambda o: o.metric not in ("bm25", "loss")),
    Rule(["checkpoint_weights", "target_data"], "for stores, not by --metric bm25", lambda o: o.metric != "bm25"),
    Rule(["exact"], "by --metric cosine and dot", lambda o: o.metric in ("cosine", "dot")),
    Rule(_READ_BY_BM25, "with --exact, --unroll or --metric bm25", lambda o: o.exact or o.unroll or o.metric == "bm25"),
    Rule(
        [key for key in _READ_BY_UNROLL if key not in (*_READ_BY_BM25, "parallel")],
        "with --exact or --unroll",
        lambda o: o.exact or o.unroll,
    ),
    Rule([key for key in keys(ExactOptions) if key not in _READ_BY_UNROLL], "with --exact", lambda o: o.exact),
    Rule(["seed"], "for a fresh adapter", lambda o: o.params == "lora" and o.adapter is None),
]

_SELECT = [
    _OVERWRITE,
    Rule(["seed"], "by --random", lambda o: o.random),
    Rule(["bottom", "quota"], "without --random", lambda o: not o.random),
    Rule(["group_by"], "with --quota", lambda o: o.quota),
    Rule(["target_data"], "with --group-by", lambda o: o.group_by),
]

_RETRAINING = [
    Rule(["beta"], "by --objective dpo", lambda o: o.objective == "dpo"),
    Rule(["restarts"], "by --schedule cosine", lambda o: o.schedule == "cosine"),
]
_TRAIN = [
    *_RETRAINING,
    Rule(["dropout_by_depth"], "with --residual-dropout", lambda o: o.residual_dropout),
    Rule(["deepspeed"], "by --parallel zero", lambda o: o.parallel == "zero"),
]

_NEED_REPLIES = (
    "response_column",
    "response_template",
    "keep_bad_rows",
    "loss_on",
    "max_length",
    "max_response_length",
)
_FOR_PROJECTION = ["config", "data", "seed", "store", "sample", *keys(ModelOptions)]
_EVALUATE = [
    Rule(["store", "sample"], "by evaluate projection", lambda o: o.measure == "projection"),
    Rule(
        [key for key in keys(EvaluateOptions) if key not in _FOR_PROJECTION],
        "by the measures that retrain, not by evaluate projection",
        lambda o: o.measure != "projection",
    ),
    Rule(["drop_fraction", "zero_weight", "repeats", "snapshots"], "by evaluate lds", lambda o: o.measure == "lds"),
    Rule(["quota"], "by evaluate selection", lambda o: o.measure == "selection"),
    Rule(["other"], "by evaluate removal and compare", lambda o: o.measure in ("removal", "compare")),
    Rule(["follow"], "by evaluate removal", lambda o: o.measure == "removal"),
    Rule(["fixed"], "by evaluate compare", lambda o: o.measure == "compare"),
    Rule(
        [
            "data",
            "out",
            "scores",
            "runs",
            "fraction",
            "count",
            "limit",
            "activation_checkpointing",
            *keys(RetrainingOptions),
        ],
        "by the measures that retrain, not by evaluate compare",
        lambda o: o.measure != "compare",
    ),
    Rule(keys(RowOptions), "with --data or --other", lambda o: o.measure != "compare" or o.other is not None),
    Rule(["seed"], "to retrain or to sample replies", lambda o: o.measure != "compare" or _has_judge(o)),
    Rule(
        ["model", "adapter", "revision", "quantize", "rope_scaling", "dtype", *keys(RetrainingOptions)],
        "without --follow, which trains as the recorded run did",
        lambda o: o.follow is None,
    ),
    Rule(
        ["count", *keys(SamplingOptions, JudgeOptions)],
        "by evaluate selection, removal and compare",
        lambda o: o.measure != "lds",
    ),
    Rule(keys(SamplingOptions), "with a judge: --judge-pattern, --judge-model or --answer-column", _has_judge),
    Rule(
        ["report_on"],
        "for the losses of --target, which a judge replaces here",
        lambda o: o.measure in ("lds", "selection") or not _has_judge(o),
    ),
    Rule(
        ["target"],
        "for losses or as the prompts, and here the judge's --prompts replace both",
        lambda o: o.measure in ("lds", "selection") or o.prompts is None,
    ),
    Rule(
        [f"target_{key}" for key in (*_NEED_TOKENS, *_NEED_REPLIES)],
        "with --target",
        lambda o: o.target is not None,
    ),
    Rule(["target_file_options"], "for losses, not for a judge's prompts", lambda o: not _has_judge(o)),
    *_RETRAINING,
]

_TRACE = [
    Rule(
        ["prompts", "samples", "temperature", "seed", *keys(RowOptions, prefix="target_")],
        "to sample replies, which --judged already has",
        lambda o: o.judged is None,
    ),
    Rule(["seed"], "at a --temperature above 0", lambda o: o.temperature != 0),
]

_EXPLAIN = [_OVERWRITE, Rule(["proj_dim"], "to find the leading rows, without --row", lambda o: o.row is None)]

_DOCTOR = [
    Rule(
        [key for key in keys(DoctorOptions) if key != "device"],
        "with --model",
        lambda o: o.model is not None or o.adapter,
    ),
]

# `accepts_options` applies these before a command starts.
COMMAND_RULES: dict[type, list[Rule]] = {
    ScoreOptions: _SCORE,
    AskOptions: [_DAMPING],
    SelectOptions: _SELECT,
    AuditOptions: [_OVERWRITE],
    TrainOptions: _TRAIN,
    EvaluateOptions: _EVALUATE,
    TraceOptions: _TRACE,
    ExplainOptions: _EXPLAIN,
    DoctorOptions: _DOCTOR,
}
