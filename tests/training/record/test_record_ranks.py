"""Records and replays of runs on two ranks of the real engines. One launch runs every case."""

import copy
import importlib.util
import json
import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback

import gradattr
from gradattr.models.distributed.zero import import_deepspeed
from gradattr.training.record.training_run import open_run
from tests.collection.processes import Job
from tests.evaluation import recorded
from tests.exact import with_lora
from tests.tiny import token_rows
from tests.training.record.recording import assert_record_explains, recorded_trainer

ROWS = token_rows(12)
AUTO = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
AUTO |= {"gradient_accumulation_steps": "auto", "zero_allow_untested_optimizer": True}
DEEPSPEED_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}
CASES = {
    "ddp": {"gradient_accumulation_steps": 2},
    "ddp, each rank averaging alone": {"average_tokens_across_devices": False},
    "zero 2": {"deepspeed": AUTO | {"zero_optimization": {"stage": 2}}, "gradient_accumulation_steps": 2},
    "zero 2, own optimizer": {
        "deepspeed": AUTO | DEEPSPEED_OPTIMIZER | {"zero_optimization": {"stage": 2}},
        "warmup_steps": 6,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
    },
    "zero 3": {"deepspeed": AUTO | {"zero_optimization": {"stage": 3}}},
}


class RatesInUse(TrainerCallback):
    def __init__(self):
        self.rates = []

    def on_train_begin(self, args, state, control, optimizer, **kwargs):
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        optimizer.register_step_pre_hook(lambda used, *_: self.rates.append(used.param_groups[0]["lr"]))


def run_cases(model_folder, folder):
    dist.init_process_group("gloo")
    loop = {"data": recorded.ROWS, "batch_size": 4, "epochs": 2, "lr": 0.01, "warmup": 2, "snapshots": 1}
    gradattr.train(model=model_folder, out=folder / "gradattr", params="lora", **loop)
    recorded.train(recorded.load(model_folder, lora_dropout=0.3), folder / "dropout", ddp_backend="gloo")
    if importlib.util.find_spec("trl"):
        recorded.train_with_trl("DPO", recorded.load(model_folder), folder / "DPO", recorded.PAIRS, ddp_backend="gloo")
    import_deepspeed()
    models = [with_lora(AutoModelForCausalLM.from_pretrained(model_folder)) for _ in CASES]
    outcomes = {}
    for (case, options), model in zip(CASES.items(), models, strict=True):
        try:
            used = RatesInUse()
            recorded_trainer(model, ROWS, folder / case, ddp_backend="gloo", callbacks=[used], **options).train()
            outcomes[case] = used.rates
        except Exception:
            outcomes[case] = traceback.format_exc()
        (folder / f"outcomes{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()


@pytest.fixture(scope="module")
def runs(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    codes, printed = Job(run_cases, llama_folder, folder, ranks=2).wait(240)
    assert codes == [0, 0], [text[-4000:] for text in printed]
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_saved_no_checkpoint(runs, llama_folder, case):
    rates = json.loads((runs / "outcomes0.json").read_text())[case]
    assert isinstance(rates, list), rates
    run, base = open_run(runs / case), AutoModelForCausalLM.from_pretrained(llama_folder)
    np.testing.assert_allclose([step.rates[0] for step in run.record.steps(run.step)], rates)
    run.record.check_base_model(base)
    start, final = (
        PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True)
        for folder in (run.record.start, run.final)
    )
    assert all(map(torch.equal, start.parameters(), with_lora(base).parameters()))
    if "own optimizer" in case:
        store = gradattr.collect(follow=run.folder, data=ROWS, out=runs / "store", projector="none")
        assert store.header.transform == "adam-scale" and np.abs(store).sum(axis=1).all()
    else:
        assert_record_explains(start, final, run.folder)


@pytest.mark.parametrize("case", [*CASES, "gradattr", "dropout", "DPO"])
def test_a_run_of_two_ranks_is_replayed_in_one_process(runs, case):
    if case == "DPO":
        pytest.importorskip("trl")
    assert recorded.replay_error(runs / case) < 1e-4
