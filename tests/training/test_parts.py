"""Schedules, the choice of rows, residual dropout and the count of operations."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import get_scheduler

from gradattr import GradattrError
from gradattr.data import open_rows, tokenize
from gradattr.training.metrics import FlopCounts
from gradattr.training.schedule import BatchSchedule, learning_rate_schedule
from gradattr.training.trainable_model import add_residual_dropout
from gradattr.training.zero import check_safe_to_unpickle
from gradattr.training.zero_config import zero_config
from tests.tiny import VOCABULARY, tiny_model, token_rows
from tests.training.runs import parsed


def rates(total, **options):
    return list(map(learning_rate_schedule(parsed(**options).optim, total), range(total)))


@pytest.mark.parametrize("warmup, warmup_steps", [(0, 0), (4, 4), (0.1, 3), (40, 40)])
@pytest.mark.parametrize(
    "ours, theirs, extra",
    [
        ({}, "cosine", None),
        ({"restarts": 2}, "cosine_with_restarts", {"num_cycles": 3}),
        ({"schedule": "linear"}, "linear", None),
        ({"schedule": "constant"}, "constant_with_warmup", None),
    ],
)
def test_schedules_equal_those_of_transformers(ours, theirs, extra, warmup, warmup_steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    (expected,) = get_scheduler(theirs, optimizer, warmup_steps, 23, extra).lr_lambdas
    assert rates(23, warmup=warmup, **ours) == pytest.approx(list(map(expected, range(23))))


def test_every_restart_is_at_the_peak():
    assert rates(98, restarts=48) == pytest.approx([1, 0.5] * 49)


@pytest.fixture(scope="module")
def plan_with():
    rows = open_rows([{"input_ids": [4, 5], "labels": [-100, -100]}, *token_rows(100)], parsed().rows)
    with tokenize(rows, None, parsed().tokens, vocabulary=VOCABULARY, context=None) as examples:
        yield lambda **options: BatchSchedule(examples, parsed(**options))


def test_a_fraction_is_seeded_nested_and_apart_from_the_held_out_rows(plan_with):
    small, large, other = (
        plan_with(fraction=fraction, holdout=0.2, seed=seed) for fraction, seed in ((0.1, 0), (1, 0), (0.1, 1))
    )
    assert (len(small.rows), len(small.holdout)) == (8, 20)
    assert set(small.rows) < set(large.rows) and set(small.rows) != set(other.rows)
    assert small.holdout.tolist() == large.holdout.tolist()
    assert sorted([*large.rows, *large.holdout]) == list(range(1, 101))


def test_every_epoch_takes_every_row_once_in_a_new_order_however_it_is_split(plan_with):
    plan = plan_with(batch_size=33, epochs=2)
    epochs = [[row for step in range(first, first + 4) for row in plan.rows_of(step)] for first in (1, 5)]
    assert plan.steps == 8 and epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(1, 101))
    for rows in (plan.rows_of(1), plan.rows_of(4)):
        batches = [batch for part in range(3) for batch in plan.batches(rows, part, 3, plan.passes(len(rows), 3))]
        assert sorted(row for batch in batches for row in batch.rows_B[batch.weights_S > 0]) == sorted(rows)


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "gpt_neox", "gpt2"])
@pytest.mark.parametrize("by_depth, shares", [(False, [0.6, 0.6, 0.6]), (True, [0, 0.3, 0.6])])
def test_residual_dropout_leaves_the_stream_unchanged_where_both_branches_drop(family, by_depth, shares):
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if family == "gpt2" else {}
    model = tiny_model(family, num_hidden_layers=3, **no_dropout)
    ids = torch.randint(VOCABULARY, (8, 64), generator=torch.Generator().manual_seed(0))
    before = model(ids).logits
    add_residual_dropout(model, 0.6, by_depth=by_depth)
    assert torch.equal(model(ids).logits, before)
    unchanged = []
    for block in model.base_model.h if family == "gpt2" else model.base_model.layers:
        block.register_forward_hook(
            lambda _, inputs, output: unchanged.append((output == inputs[0]).float().mean().item())
        )
    torch.manual_seed(0)
    model.train()(ids)
    assert unchanged == pytest.approx([share**2 for share in shares], abs=0.02)


@pytest.mark.parametrize("family", ["opt", "bloom"])
def test_residual_dropout_is_refused_where_the_branches_are_not_layers_of_their_own(family):
    with pytest.raises(GradattrError, match="--residual-dropout|residual_dropout"):
        add_residual_dropout(tiny_model(family), 0.1, by_depth=False)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_operations_in_matrices_are_those_that_torch_counts(frozen):
    model = tiny_model().requires_grad_(not frozen)
    model.get_input_embeddings().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(10)[None], logits_to_keep=torch.arange(10)[None] < 3).logits.sum().backward()
    work = FlopCounts.of(model)
    assert 10 * work.per_token + 3 * work.per_label == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def completed(tmp_path, text, **values):
    (tmp_path / "ds.json").write_text(
        text if isinstance(text, str) else json.dumps({"zero_optimization": {"stage": 3}} | text)
    )
    return zero_config(parsed(parallel="zero", deepspeed=tmp_path / "ds.json", **values), 2, 4, 64)


def test_a_deepspeed_file_written_for_trainer_is_completed_from_the_flags(tmp_path, capsys):
    theirs = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    theirs |= {"fp16": {"enabled": "auto", "hysteresis": 3}, "bf16": {"enabled": "auto"}}
    theirs |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": "WarmupLR"}}
    theirs["zero_optimization"] = {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": True}
    config = completed(tmp_path, theirs, dtype="bfloat16", max_grad_norm=0.5)
    assert config["zero_optimization"] == {"stage": 3, "reduce_bucket_size": 64**2, "overlap_comm": True}
    assert (config["fp16"], config["bf16"]) == ({"enabled": False, "hysteresis": 3}, {"enabled": True})
    assert (config["gradient_accumulation_steps"], config["gradient_clipping"]) == (4, 0.5)
    assert "optimizer" not in config and "scheduler" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, cause",
    [
        ("{", "JSON"),
        ("[]", "stage"),
        ({"zero_optimization": {"stage": 0}}, "stage"),
        ({"bf16": True}, "bf16"),
        ({"bf16": {"enabled": True}}, "bf16.enabled.*--dtype"),
        ({"train_batch_size": 8}, "train_batch_size.*8.*--batch-size.*32"),
        ({"gradient_clipping": 5}, "--max-grad-norm"),
        ({"optimizer": {"type": "Lamb"}}, "type"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "lr"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, "nvme"),
    ],
)
def test_a_deepspeed_file_that_disagrees_is_refused(text, cause, tmp_path):
    with pytest.raises(GradattrError, match=f"ds.json: .*{cause}"):
        completed(tmp_path, text)


def test_a_zero_shard_that_names_a_function_is_refused(tmp_path):
    torch.save({"state": torch.ones(2), "hook": print}, tmp_path / "shard.pt")
    with pytest.raises(GradattrError, match="shard.pt.*print"):
        check_safe_to_unpickle(tmp_path / "shard.pt")
