# Written by scripts/options-page. Change the options' declarations, and run it again.
# fmt: off
# ruff: noqa: E501
"""The keywords of the public functions, for editors and type checkers. None always means "not given"."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    import torch

StrPath = str | PathLike[str]


class _GradientKeys(TypedDict, total=False):
    params: str | None
    projector: Literal["sketch", "rademacher", "none"] | None
    proj_dim: int | Sequence[int] | None
    seed: int | None
    transform: Literal["none", "sign", "adam", "less", "rms", "adam-scale", "ekfac", "kfac", "auto"] | None
    ekfac_rows: int | None
    ekfac_damping: float | None
    kfac_rows: int | None
    kfac_damping: float | None
    features: Literal["gradient", "hidden", "hidden-mean", "hidden-weighted"] | None
    store_dtype: 'Literal["float16", "float32", "int8", "int4", "int1"] | torch.dtype | None'


class _ObjectiveKeys(TypedDict, total=False):
    objective: Literal["loss", "margin", "dpo", "drift", "direction"] | None
    beta: float | None
    reference: StrPath | None
    direction: StrPath | None
    direction_layer: int | None


class _TargetObjectiveKeys(TypedDict, total=False):
    target_objective: Literal["loss", "margin", "dpo", "drift", "direction"] | None
    target_beta: float | None
    target_reference: StrPath | None
    target_direction: StrPath | None
    target_direction_layer: int | None


class _LoraKeys(TypedDict, total=False):
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None


class _RowKeys(TypedDict, total=False):
    limit: int | None
    split: str | None
    subset: str | None
    data_revision: str | None
    messages_column: str | None
    prompt_column: str | None
    response_column: str | None
    prompt_template: str | None
    response_template: str | None
    pair_columns: str | Sequence[str] | None
    text_column: str | None
    span_column: str | None
    weight_column: str | None
    text_rows: Literal["line", "paragraph", "file"] | None
    file_options: Any
    chunk_length: int | None
    keep_bad_rows: bool | None


class _TokenKeys(TypedDict, total=False):
    chat_format: StrPath | None
    loss_on: Literal["assistant", "last", "all", "completion", "generation"] | None
    max_length: int | None
    max_response_length: int | None


class _TargetRowKeys(TypedDict, total=False):
    target_limit: int | None
    target_split: str | None
    target_subset: str | None
    target_data_revision: str | None
    target_messages_column: str | None
    target_prompt_column: str | None
    target_response_column: str | None
    target_prompt_template: str | None
    target_response_template: str | None
    target_pair_columns: str | Sequence[str] | None
    target_text_column: str | None
    target_span_column: str | None
    target_weight_column: str | None
    target_text_rows: Literal["line", "paragraph", "file"] | None
    target_file_options: Any
    target_chunk_length: int | None
    target_keep_bad_rows: bool | None


class _TargetTokenKeys(TypedDict, total=False):
    target_chat_format: StrPath | None
    target_loss_on: Literal["assistant", "last", "all", "completion", "generation"] | None
    target_max_length: int | None
    target_max_response_length: int | None


class _WorkKeys(TypedDict, total=False):
    batch_tokens: int | None
    batch_size: int | None
    block_size: int | None
    shard_rows: int | None
    plain_autograd: bool | None
    parallel: Literal["ddp", "fsdp", "zero"] | None
    part: str | None


class CollectKeywords(_GradientKeys, _ObjectiveKeys, _TargetObjectiveKeys, _LoraKeys, _RowKeys, _TokenKeys, _TargetRowKeys, _TargetTokenKeys, _WorkKeys, total=False):
    target: Any
    out: StrPath | None
    target_out: Any
    like: Any
    checkpoints: StrPath | Sequence[StrPath] | None
    follow: StrPath | None
    config: StrPath | None
    optimizer_state: Any
    loss_fn: Any
    bytes_per_row: int | None
    dry_run: bool | None
    overwrite: bool | None
    revision: str | None
    adapter: StrPath | None
    tokenizer: Any
    dtype: 'Literal["float32", "bfloat16", "float16"] | torch.dtype | None'
    quantize: Literal["int8", "nf4", "fp4"] | None
    device: 'str | torch.device | None'
    attention: str | None
    rope_scaling: float | None
    activation_checkpointing: bool | None
    trust_remote_code: bool | None


class _ModelKeys(TypedDict, total=False):
    model: Any
    revision: str | None
    adapter: StrPath | None
    tokenizer: Any
    dtype: 'Literal["float32", "bfloat16", "float16"] | torch.dtype | None'
    quantize: Literal["int8", "nf4", "fp4"] | None
    device: 'str | torch.device | None'
    attention: str | None
    rope_scaling: float | None
    activation_checkpointing: bool | None
    trust_remote_code: bool | None


class _DataFileKeys(_LoraKeys, _RowKeys, _TokenKeys, _TargetRowKeys, _TargetTokenKeys, total=False):
    params: str | None
    transform: Literal["none", "sign", "adam", "less", "rms", "adam-scale"] | None
    seed: int | None


class _ExactKeys(_ModelKeys, _ObjectiveKeys, _TargetObjectiveKeys, _DataFileKeys, total=False):
    data: Any
    checkpoints: StrPath | Sequence[StrPath] | None
    follow: StrPath | None
    optimizer_state: Any
    exact_rows: int | None
    target_memory: float | None
    batch_tokens: int | None
    plain_autograd: bool | None
    parallel: Literal["ddp", "fsdp", "zero"] | None


class ScoreKeywords(_ExactKeys, total=False):
    metric: Literal["cosine", "dot", "influence", "self-influence", "bm25", "loss"] | None
    damping: float | None
    checkpoint_weights: float | Sequence[float] | None
    aggregate: Literal["mean", "max", "group-max"] | None
    group_by: str | None
    target_data: Any
    weights: float | Sequence[float] | None
    exact: bool | None
    unroll: StrPath | None
    token_scores: str | None
    top_k: int | None
    proj_dim: int | None
    out: StrPath | None
    overwrite: bool | None


class SelectKeywords(TypedDict, total=False):
    out: StrPath | None
    fraction: float | None
    count: int | None
    tokens: int | None
    ranks: str | None
    threshold: float | None
    drop: bool | None
    bottom: bool | None
    random: bool | None
    seed: int | None
    dedupe: float | None
    quota: bool | None
    group_by: str | None
    target_data: Any
    mix_by: str | None
    overwrite: bool | None


class AuditKeywords(TypedDict, total=False):
    top_k: int | None
    neighbours: int | None
    sample: int | None
    dedupe: float | None
    data: Any
    proj_dim: int | None
    checkpoint_weights: float | Sequence[float] | None
    out: StrPath | None
    overwrite: bool | None


class ReportKeywords(TypedDict, total=False):
    out: StrPath | None
    top_k: int | None
    by: str | None
    target_by: str | None
    data: Any
    target_data: Any
    metric: Literal["cosine", "dot", "influence", "self-influence", "bm25", "loss"] | None
    damping: float | None
    checkpoint_weights: float | Sequence[float] | None
    aggregate: Literal["mean", "max", "group-max"] | None
    group_by: str | None
    weights: float | Sequence[float] | None
    proj_dim: int | None
    overwrite: bool | None


class _SamplingKeys(TypedDict, total=False):
    prompts: Any
    samples: int | None
    max_new_tokens: int | None
    temperature: float | None


class _JudgeKeys(TypedDict, total=False):
    judge_pattern: str | None
    judge_model: StrPath | None
    judge_question: str | None
    judge_label: str | None
    answer_column: str | None
    judge: Any


class _TraceCollectKeys(TypedDict, total=False):
    follow: StrPath | None
    params: str | None
    transform: Literal["none", "sign", "adam", "less", "rms", "adam-scale", "ekfac", "kfac", "auto"] | None
    proj_dim: int | None
    store_dtype: 'Literal["float16", "float32", "int8", "int4", "int1"] | torch.dtype | None'
    batch_tokens: int | None


class TraceKeywords(_SamplingKeys, _JudgeKeys, _TraceCollectKeys, _ObjectiveKeys, _TargetObjectiveKeys, _RowKeys, _TokenKeys, total=False):
    out: StrPath | None
    judged: Any
    base: StrPath | None
    metric: Literal["cosine", "dot"] | None
    by: str | None
    top_k: int | None
    explain: int | None
    seed: int | None
    overwrite: bool | None
    revision: str | None
    adapter: StrPath | None
    tokenizer: Any
    dtype: 'Literal["float32", "bfloat16", "float16"] | torch.dtype | None'
    quantize: Literal["int8", "nf4", "fp4"] | None
    device: 'str | torch.device | None'
    attention: str | None
    rope_scaling: float | None
    activation_checkpointing: bool | None
    trust_remote_code: bool | None
    target_limit: int | None
    target_split: str | None
    target_subset: str | None
    target_data_revision: str | None
    target_messages_column: str | None
    target_prompt_column: str | None
    target_prompt_template: str | None
    target_pair_columns: str | Sequence[str] | None
    target_text_column: str | None
    target_text_rows: Literal["line", "paragraph", "file"] | None


class _SessionKeys(_ModelKeys, _TargetObjectiveKeys, total=False):
    data: Any
    optimizer_state: Any
    follow: StrPath | None
    proj_dim: int | None
    batch_tokens: int | None
    plain_autograd: bool | None
    reference: StrPath | None
    direction: StrPath | None
    target_weight_column: str | None


class ExplainKeywords(_SessionKeys, total=False):
    row: int | Sequence[int] | None
    prompt: str | None
    reply: str | None
    weights: float | Sequence[float] | None
    metric: Literal["cosine", "dot"] | None
    by: Literal["predicted", "read"] | None
    out: StrPath | None
    overwrite: bool | None


class InfoKeywords(TypedDict, total=False):
    verify: bool | None


class ExportKeywords(TypedDict, total=False):
    out: StrPath | None
    proj_dim: int | None
    overwrite: bool | None


class _OptimizerKeys(TypedDict, total=False):
    optimizer: Literal["adamw", "adamw-8bit"] | None
    lr: float | None
    lora_lr: float | None
    betas: float | Sequence[float] | None
    eps: float | None
    weight_decay: float | None
    max_grad_norm: float | None
    schedule: Literal["cosine", "linear", "constant"] | None
    restarts: int | None
    warmup: float | None


class _OutputKeys(TypedDict, total=False):
    save_every: int | None
    keep: int | None
    snapshots: int | None
    log_every: int | None
    wandb: str | None
    overwrite: bool | None


class TrainKeywords(_ModelKeys, _LoraKeys, _RowKeys, _TokenKeys, _OptimizerKeys, _OutputKeys, total=False):
    config: StrPath | None
    data: Any
    out: StrPath | None
    params: Literal["full", "lora"] | None
    objective: Literal["loss", "dpo"] | None
    beta: float | None
    from_scratch: bool | None
    modules_to_save: str | Sequence[str] | None
    fraction: float | None
    holdout: float | None
    seed: int | None
    epochs: int | None
    steps: int | None
    batch_size: int | None
    micro_batch_size: int | None
    lora_dropout: float | None
    residual_dropout: float | None
    dropout_by_depth: bool | None
    fp8: bool | None
    compile: bool | None
    parallel: Literal["ddp", "fsdp", "zero", "tp"] | None
    deepspeed: StrPath | None


class RunKeywords(_ModelKeys, _RowKeys, _TokenKeys, _TargetRowKeys, _TargetTokenKeys, total=False):
    data: Any
    target: Any
    out: StrPath | None
    name: str | None
    parallel: Literal["ddp", "fsdp", "zero"] | None


class _RetrainingKeys(_OptimizerKeys, _LoraKeys, total=False):
    params: str | None
    objective: Literal["loss", "dpo"] | None
    beta: float | None
    epochs: int | None
    batch_size: int | None
    micro_batch_size: int | None
    snapshots: int | None


class EvaluateKeywords(_ModelKeys, _SamplingKeys, _JudgeKeys, _RetrainingKeys, _RowKeys, _TokenKeys, _TargetRowKeys, _TargetTokenKeys, total=False):
    config: StrPath | None
    data: Any
    target: Any
    out: StrPath | None
    scores: Any
    follow: StrPath | None
    fixed: StrPath | None
    report_on: str | None
    runs: int | None
    fraction: float | None
    count: int | None
    quota: bool | None
    other: Any
    drop_fraction: float | None
    zero_weight: bool | None
    repeats: int | None
    seed: int | None
    store: Any
    sample: int | None


class DoctorKeywords(_LoraKeys, total=False):
    row_tokens: int | None
    params: str | None
    proj_dim: int | Sequence[int] | None
    batch_tokens: int | None
    revision: str | None
    adapter: StrPath | None
    dtype: 'Literal["float32", "bfloat16", "float16"] | torch.dtype | None'
    quantize: Literal["int8", "nf4", "fp4"] | None
    device: 'str | torch.device | None'
    attention: str | None
    rope_scaling: float | None
    activation_checkpointing: bool | None
    trust_remote_code: bool | None


class SessionKeywords(_TargetObjectiveKeys, total=False):
    data: Any
    optimizer_state: Any
    follow: StrPath | None
    proj_dim: int | None
    batch_tokens: int | None
    plain_autograd: bool | None
    reference: StrPath | None
    direction: StrPath | None
    target_weight_column: str | None
    revision: str | None
    adapter: StrPath | None
    tokenizer: Any
    dtype: 'Literal["float32", "bfloat16", "float16"] | torch.dtype | None'
    quantize: Literal["int8", "nf4", "fp4"] | None
    device: 'str | torch.device | None'
    attention: str | None
    rope_scaling: float | None
    activation_checkpointing: bool | None
    trust_remote_code: bool | None


class AskKeywords(TypedDict, total=False):
    metric: Literal["cosine", "dot", "influence"] | None
    damping: float | None
    aggregate: Literal["mean", "max"] | None
    top_k: int | None
