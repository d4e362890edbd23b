"""Run on two ranks: each engine takes two steps and saves its state under the folder given.

Both ranks see the same batch, so the moments should also be those of one process.
"""

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_optimizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import Trainer, TrainingArguments

from gradattr.gradients.optimizer_state import load_moments
from tests.gradients.optimizer_state.cases import (
    SETTINGS,
    assert_same,
    llama,
    loss_of,
    stepped,
    trained,
    two_groups,
    with_lora,
)
from tests.tiny import token_rows


def build(case):
    return with_lora(llama(), "maths") if "lora" in case else llama()


def fsdp(folder, version, layout):
    model = build(folder.name)
    if version == 1:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = stepped(model)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type=layout)
    if version == 1:
        # Offloading a tensor that is already on the CPU frees it while it is in use.
        plugin.state_dict_config.offload_to_cpu = plugin.optim_state_dict_config.offload_to_cpu = False
    save_fsdp_optimizer(plugin, PartialState(cpu=True), optimizer, model, folder)
    dist.barrier()
    if version == 2:
        assert_same(folder, build(folder.name), load_moments(optimizer, model, list(trained(model))))


def zero(folder, stage, **settings):
    model = build(folder.name)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **settings}}
    config |= {"gradient_clipping": 0, "optimizer": {"type": "AdamW", "params": SETTINGS | {"torch_adam": True}}}
    config["zero_optimization"] |= {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    engine, *_ = deepspeed.initialize(model=model, model_parameters=two_groups(model), config=config)
    for step in range(2):
        engine.backward(loss_of(engine, step))
        engine.step()
    engine.save_checkpoint(folder)
    if "round_robin_gradients" not in settings:  # which leaves DeepSpeed's own map of its state wrong
        assert_same_as_engine(folder, engine, stage)


def assert_same_as_engine(folder, engine, stage):
    weights = trained(engine)
    for name, moments in load_moments(folder, engine, list(weights)).items():
        for key, moment in (("exp_avg", moments.first), ("exp_avg_sq", moments.second)):
            if stage == 3:
                assert torch.equal(moment, deepspeed.utils.safe_get_full_optimizer_state(weights[name], key)), name
            elif mapping := weights[name]._hp_mapping:
                fragment = mapping.lp_fragment_address
                rank_state = engine.optimizer.optimizer.state[
                    engine.optimizer.single_partition_of_fp32_groups[mapping.param_group_index]
                ]
                held = rank_state[key].narrow(0, mapping.hp_fragment_address.start, fragment.numel)
                assert torch.equal(moment.flatten().narrow(0, fragment.start, fragment.numel), held), name


def trainer_with_zero(folder):
    config = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto", "gradient_clipping": "auto"}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    arguments = TrainingArguments(folder, max_steps=2, per_device_train_batch_size=1, use_cpu=True, deepspeed=config)
    trainer = Trainer(with_lora(llama()), arguments, train_dataset=token_rows(4))
    trainer.train()
    assert_same_as_engine(folder / "checkpoint-2", trainer.model_wrapped, 2)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo")
    for kind in ("full", "lora"):
        fsdp(out / f"fsdp2-bin-{kind}", 2, "FULL_STATE_DICT")
        fsdp(out / f"fsdp2-dcp-{kind}", 2, "SHARDED_STATE_DICT")
        for stage in (1, 2, 3):
            zero(out / f"zero{stage}-{kind}", stage)
    fsdp(out / "fsdp1-bin-full", 1, "FULL_STATE_DICT")
    fsdp(out / "fsdp1-dcp-full", 1, "SHARDED_STATE_DICT")
    zero(out / "zero2-round-robin", 2, round_robin_gradients=True)
    zero(out / "zero2-aligned", 2, parameter_alignment=True)
    zero(out / "zero3-sub-groups", 3, sub_group_size=2000)
    trainer_with_zero(out / "trainer")
    dist.destroy_process_group()
