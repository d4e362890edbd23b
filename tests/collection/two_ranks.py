"""Run by test_ranks.py: each case collects on two ranks and is compared with one process.

Writes what happened to each case into resultsRANK.jsonl, so that one slow launch serves many tests.
"""

import gc
import json
import sys
import traceback
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import gradattr
from gradattr.config.model import ModelOptions
from gradattr.models.distributed.parallelize import local_weight_bytes
from gradattr.models.distributed.sharded import load_memory_mapped
from gradattr.models.distributed.zero import import_deepspeed
from projectors import Whole
from tests.collection.watch import watch_tokenizing
from tests.collector_internals import set_limit, watch_batches, watch_fused_blocks
from tests.exact import assert_rows_equal, exact_rows, row_loss, with_lora
from tests.gradients.objective_reference import PAIRS, VECTOR
from tests.launch import process_left_alone
from tests.models.support import multimodal_model
from tests.store.plain import rounded
from tests.tiny import VOCABULARY, save_tiny, tiny_model, token_rows

MODES = ("ddp", "fsdp", "zero")
WRAPPERS = ("DDP", "FSDP1", "FSDP1 with original parameters", "FSDP2", "ZeRO-2", "ZeRO-3", "ZeRO's default stage 3")
UNEVEN = token_rows(8) + token_rows(1, seed=1, longest=300) + [{"input_ids": [5, 6], "labels": [-100, -100]}]
# name: (model, collect's options); values that begin with @ are folders made by `prepare`
SETTINGS = {
    "tied": ("tied", {}),
    "untied, sketched, checkpointing": (
        "untied",
        {"projector": "sketch", "proj_dim": 64, "activation_checkpointing": True},
    ),
    "fewer rows than ranks": ("tied", {"limit": 1}),
    "adapter": ("tied", {"adapter": "@lora"}),
    "fresh adapter, dense": ("tied", {"params": "lora", "projector": "rademacher", "proj_dim": 32}),
    "last block": ("tied", {"params": r"layers\.1\."}),
    "adam": ("tied", {"transform": "adam", "optimizer_state": "@tied/optimizer.pt"}),
    "adam on an adapter": ("tied", {"adapter": "@lora", "transform": "adam"}),
    "rms": ("tied", {"adapter": "@lora", "transform": "rms"}),
    "half checkpoint": ("gemma", {}),
    "bfloat16 under an adapter": ("tied", {"adapter": "@lora", "dtype": "bfloat16", "batch_size": 1}),
    "DoRA": ("tied", {"adapter": "@dora"}),
    "plain autograd": ("tied", {"params": "q_proj", "plain_autograd": True}),
    "hidden": ("tied", {"features": "hidden", "projector": None}),
    "margin": ("tied", {"objective": "margin"}),
    "drift from the adapter's base": ("tied", {"adapter": "@lora", "objective": "drift"}),
    "drift from another model": ("tied", {"objective": "drift", "reference": "@untied"}),
    "dpo": ("tied", {"adapter": "@lora", "objective": "dpo", "rows": [*PAIRS, PAIRS[0] | {"chosen": "long " * 30}]}),
    "direction in the middle": ("tied", {"objective": "direction", "direction": "@v.npy", "direction_layer": 1}),
    "direction at the end": ("tied", {"objective": "direction", "direction": "@v.npy"}),
}
# Under ddp each rank has a whole model, so only the settings that change how rows are shared or run are repeated.
DDP_SETTINGS = ("tied", "fewer rows than ranks", "fresh adapter, dense", "adam", "plain autograd", "hidden", "dpo")
# ZeRO differs from FSDP in how weights are gathered, which these settings do not affect.
FSDP_ONLY = ("rms", "margin", "adam on an adapter", "direction at the end")
CASES = [f"ddp: {name}" for name in DDP_SETTINGS] + [f"fsdp: {name}" for name in SETTINGS]
CASES += [f"zero: {name}" for name in SETTINGS if name not in FSDP_ONLY]
CASES += [f"live {wrapper}: {kind}" for wrapper in WRAPPERS for kind in ("full", "lora")]
CASES += ["live ZeRO-3: experts", "FSDP1 before its first pass", "FSDP1 with LoRA on experts"]
CASES += ["FSDP1 with a weight used outside its layer"]
CASES += ["shares", "an error on one rank", "other data on one rank", "one rank by itself"]
CASES += ["ekfac under ddp", "ekfac under fsdp", "kfac under zero", "codes", "a finished run"]
CASES += ["state of FSDP2", "state of ZeRO-3", "retries in float16", "mapped checkpoints"]
CASES += [f"uneven targets under {mode}" for mode in ("fsdp", "zero")]

KINDS = ("experts", "LoRA on experts", "Gemma 3", "LoRA on Mistral 3")
CASES += [f"{kind} by autograd under {mode}" for kind in KINDS for mode in ("fsdp", "zero")]


def prepare(folder):
    save_tiny(folder / "tied", tie_word_embeddings=True)
    np.save(folder / "v.npy", VECTOR)
    save_tiny(folder / "untied", attention_bias=True)
    tiny_model("gemma2").to(torch.bfloat16).save_pretrained(folder / "gemma")
    tiny_model().config.save_pretrained(folder / "pickled")
    torch.save(tiny_model().state_dict(), folder / "pickled/pytorch_model.bin")
    with_lora(tiny_model(tie_word_embeddings=True), use_dora=True).save_pretrained(folder / "dora")
    for name, model in [
        ("tied", tiny_model(tie_word_embeddings=True)),
        ("lora", with_lora(tiny_model(tie_word_embeddings=True))),
    ]:
        model.save_pretrained(folder / name)
        optimizer = torch.optim.Adam([pair for pair in model.named_parameters() if pair[1].requires_grad], eps=1e-4)
        for row in token_rows(3, seed=9, longest=80):
            row_loss(model, row).backward()
            optimizer.step()
        torch.save(optimizer.state_dict(), folder / name / "optimizer.pt")


def collect(out, model, rows=UNEVEN, **options):
    options = {"projector": "none", "store_dtype": "float32", "batch_tokens": 50} | options
    return gradattr.collect(model, rows, out=out, **options)


def by_itself(place, alone):
    """The store that `alone` makes on this rank. Cases that name the same place share it."""
    place = Path(f"{place}-alone{dist.get_rank()}")
    return gradattr.open_store(place) if place.exists() else alone(place)


def compare(out, spread, alone, tolerance=1e-5, shared=None):
    together, expected = spread(out), by_itself(out if shared is None else Path(out).with_name(shared), alone)
    assert_rows_equal(together, expected, tolerance)
    assert together.facts().loss == pytest.approx(expected.facts().loss, rel=1e-4, nan_ok=True)
    assert together.header.checkpoints[0].weights == expected.header.checkpoints[0].weights
    assert together.header.checkpoints[0].adapter == expected.header.checkpoints[0].adapter
    assert together.header.parameters == expected.header.parameters


def named_case(folder, out, mode, name):
    model, options = SETTINGS[name]
    options = {key: folder / value[1:] if str(value).startswith("@") else value for key, value in options.items()}
    alone = partial(collect, model=folder / model, **options)
    if name == "plain autograd" and mode != "ddp":
        with pytest.raises(gradattr.GradattrError, match="q_proj"):
            alone(out, parallel=mode)
        return

    def spread(out):
        with pytest.MonkeyPatch.context() as patch:
            fused_blocks = watch_fused_blocks(patch)
            store = alone(out, parallel=mode)
        if name in ("tied", "adapter"):
            assert fused_blocks
        return store

    compare(out, spread, alone, 0.02 if "dtype" in options else 1e-5, shared=name)


def by_autograd(out, kind, mode):
    """The ranks' rows go to other experts, and no row reaches a tower."""
    base, options = f"{out}-model", {}
    if "experts" in kind:
        model = tiny_model("mixtral", num_local_experts=6)
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    elif kind == "Gemma 3":
        model = multimodal_model("gemma3")
    else:
        model = multimodal_model("mistral3")
        targets = {"target_modules": ["q_proj", "down_proj"]}
    model.save_pretrained(base)  # on the first rank only
    if "LoRA" in kind:
        model, options = with_lora(model, **targets), {"adapter": f"{base}-adapter"}
        if dist.get_rank() == 0:
            model.save_pretrained(options["adapter"])
    dist.barrier()
    rows = UNEVEN[:-1]
    assert_rows_equal(collect(out, base, rows, parallel=mode, **options), exact_rows(model, rows), 1e-4)


def wrap(model, wrapper):
    """The wrapped model, and a function that takes a training step with it."""
    if wrapper.startswith("ZeRO"):
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": int(wrapper[-1])}}
        config["zero_optimization"]["reduce_bucket_size"] = 10**5
        if "default" not in wrapper:  # which keeps all weights as small as these whole
            config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.0)
        model = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
        return model, lambda loss: (model.backward(loss), model.step())
    if wrapper == "DDP":
        model = DistributedDataParallel(model)
    elif wrapper == "FSDP2":
        for block in [module for module in model.modules() if isinstance(module, LlamaDecoderLayer)]:
            fully_shard(block)
        fully_shard(model)
    else:
        original = wrapper != "FSDP1" or not all(p.requires_grad for p in model.parameters())
        policy = ModuleWrapPolicy({LlamaDecoderLayer})
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=original
        )
    return model, lambda loss: loss.backward()


def live_case(out, wrapper, kind):
    def build():
        model = tiny_model("mixtral" if kind == "experts" else "llama", tie_word_embeddings=True)
        return with_lora(model) if kind == "lora" else model

    def train():
        """The gradients of one more pass, which show whether the engine still works as before."""
        model.zero_grad()
        ids = torch.tensor([[5, 6, 7, 8 + dist.get_rank()]])
        step(model(input_ids=ids, labels=ids).loss)
        if wrapper.startswith("ZeRO"):
            return [float(model.get_global_grad_norm())]
        return [
            getattr(p.grad, "_local_tensor", p.grad).norm().item() for p in model.parameters() if p.grad is not None
        ]

    model, step = wrap(build(), wrapper)
    before = train()
    compare(out, partial(collect, model=model), partial(collect, model=build()), shared=f"live {kind}")
    assert train() == pytest.approx(before, rel=1e-5) and any(before)


def shares(folder, out):
    """Between batches, a sharded rank holds half of Adam's state, and half of the weights plus one embedding."""
    weights = load_file(folder / "tied/model.safetensors")
    whole, embedding = sum(weight.nbytes for weight in weights.values()), weights["model.embed_tokens.weight"].nbytes
    for mode in ("fsdp", "zero"):
        held = []

        def measure(collector, _, held=held):
            of_weights = local_weight_bytes(collector.model.module)
            of_state = sum(values.nbytes for values, _ in collector.transform.state._tensors.values())
            held.append(((of_weights - embedding) / whole, of_state / (2 * whole)))

        with pytest.MonkeyPatch.context() as patch:
            watch_batches(patch, measure)
            collect(f"{out}{mode}", folder / "tied", transform="adam", parallel=mode)
        assert held and np.max(held) < 0.52, held


def uneven_targets(folder, mode):
    """Targets too large to hold are summed by parameter. With three, one rank has none in the second round."""
    model, rows, targets = tiny_model(tie_word_embeddings=True), UNEVEN[:4], token_rows(3, seed=2)
    options = {"exact": True, "metric": "dot", "aggregate": "mean", "batch_tokens": 1, "parallel": mode}
    with pytest.MonkeyPatch.context() as patch:
        set_limit(patch, "largest whole target", 0)
        patch.setattr(Whole, "zeros", None)
        batches = watch_batches(patch, set_size=len(targets))
        scores = gradattr.score(rows, targets, model=folder / "tied", **options)
    counts = [None, None]
    dist.all_gather_object(counts, len(batches))
    assert sorted(counts) == [1, 2]  # a dot product needs no norms, so one pass is enough
    assert_rows_equal(
        np.asarray(scores).reshape(1, -1), [exact_rows(model, rows) @ exact_rows(model, targets).mean(0)], 1e-4
    )


def sharded_state(folder, out, wrapper):
    """Moments that are spread over the ranks, live or saved, give the rows that one process's moments give."""
    model, plain = tiny_model(tie_word_embeddings=True), tiny_model(tie_word_embeddings=True)
    settings, saved = {"lr": 0.0, "eps": 1e-2}, f"{out}-state"
    if wrapper == "FSDP2":
        model, _ = wrap(model, wrapper)
    optimizer, expected = (torch.optim.AdamW(each.parameters(), **settings) for each in (model, plain))
    if wrapper == "ZeRO-3":
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
        config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 10**5}
        model = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    for row in token_rows(3, seed=9, longest=80):
        ids = torch.tensor([row["input_ids"]])
        for each, item in ((model, optimizer), (plain, expected)):
            loss = each(input_ids=ids, labels=ids).loss
            if hasattr(each, "step"):
                each.backward(loss), each.step()
            else:
                loss.backward(), item.step(), item.zero_grad()
    alone = partial(collect, model=plain, transform="adam", optimizer_state=expected)
    live = partial(collect, model=model, transform="adam")
    if wrapper == "FSDP2":
        compare(f"{out}live", partial(live, optimizer_state=optimizer), alone, shared=wrapper)
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=saved)
    else:
        for unreadable in (optimizer, model.optimizer):
            with pytest.raises(gradattr.GradattrError, match="checkpoint"):
                live(f"{out}live", optimizer_state=unreadable)
        model.save_checkpoint(saved)
    compare(f"{out}saved", partial(live, optimizer_state=saved), alone, shared=wrapper)
    for mode in ("fsdp", "zero"):
        named = partial(collect, model=folder / "tied", transform="adam", optimizer_state=saved, parallel=mode)
        compare(f"{out}{mode}", named, alone, shared=wrapper)


def whitened(folder, out, transform, mode):
    """Eigenvectors are arbitrary in sign, so a fit is judged by its inner products, and its use by `like`."""
    ours = partial(collect, model=folder / "tied", transform=transform)
    together, alone = ours(out, parallel=mode), np.asarray(by_itself(folder / transform, ours))
    assert_rows_equal(np.asarray(together) @ np.asarray(together).T, alone @ alone.T, 1e-3)
    assert_rows_equal(together, gradattr.collect(data=UNEVEN, like=together, out=f"{out}-like{dist.get_rank()}"), 1e-4)


def codes(out):
    """Each rank rounds its own rows, and floats never travel."""
    sketched = partial(collect, model=tiny_model(), projector="sketch", proj_dim=64, parallel="ddp")
    with mock.patch.object(dist, "gather_object", wraps=dist.gather_object) as gather:
        stored = sketched(out, store_dtype="int4")
    results = [result for call in gather.call_args_list for result in call.args[0]]
    sent = [result.vectors[64].codes for result in results if 64 in result.vectors]  # the others are the probe's
    assert sent and all(item.dtype == np.uint8 and item.shape[1] == 32 for item in sent)
    assert_rows_equal(stored, rounded(sketched(f"{out}-floats", store_dtype="float32"), "int4"), 1e-5)


def finished_run(folder, out):
    """No rank tokenizes again, and yet each one's rows are checked."""
    again = partial(collect, out, folder / "tied", parallel="fsdp")
    first = np.asarray(again())
    with pytest.MonkeyPatch.context() as patch:
        tokenized = watch_tokenizing(patch)
        assert np.array_equal(again(), first) and not tokenized
    with pytest.raises(gradattr.GradattrError, match="Rank 1.*rows"):
        again(UNEVEN[::-1] if dist.get_rank() else UNEVEN)


def retries_in_float16(folder, out):
    """Only one rank overflows, and the other must repeat its batch all the same."""
    for mode in ("fsdp", "zero"):
        passes = []

        def overflow(module, inputs, passes=passes):
            is_second_block = isinstance(module, LlamaDecoderLayer) and module.self_attn.layer_idx == 1
            if is_second_block and inputs[0].shape[1] > 100 and torch.is_grad_enabled():
                passes.append(inputs[0].register_hook(lambda g: g * (torch.inf if len(passes) < 3 else 1)))

        alone = partial(collect, model=folder / "tied", dtype="float16", batch_size=1)
        with torch.nn.modules.module.register_module_forward_pre_hook(overflow):
            together = alone(f"{out}{mode}", parallel=mode)
        counts = [None, None]
        dist.all_gather_object(counts, len(passes))
        assert sorted(counts) == [0, 3], (mode, counts)
        assert_rows_equal(together, by_itself(out, alone), 0.01)


def mapped_checkpoints(folder):
    """Before it is sharded, a model takes none of the rank's own memory: its weights lie in mapped files."""
    for name in ("tied", "gemma", "pickled"):
        model = load_memory_mapped(ModelOptions(model=str(folder / name)))
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines if str(folder / name) in line]
        assert all(any(low <= weight.data_ptr() < high for low, high in spans) for weight in model.parameters()), name


def error_on_one_rank(out):
    model = tiny_model()

    def fail(_, inputs):
        if dist.get_rank() == 1 and inputs[0].shape[1] not in (7, 1):
            raise ZeroDivisionError("only here")

    hook = model.model.embed_tokens.register_forward_pre_hook(fail)
    with pytest.raises((ZeroDivisionError, gradattr.GradattrError), match="only here"):
        collect(out, model, parallel="ddp")
    hook.remove()
    compare(out, partial(collect, model=model, parallel="ddp"), partial(collect, model=model))


def run_case(folder, out, case):
    head, _, tail = case.partition(": ")
    if head in MODES:
        named_case(folder, out, head, tail)
    elif head.startswith("live "):
        live_case(out, head.removeprefix("live "), tail)
    elif " by autograd under " in case:
        by_autograd(out, *case.split(" by autograd under "))
    elif case == "FSDP1 before its first pass":
        compare(out, partial(collect, model=wrap(tiny_model(), "FSDP1")[0]), partial(collect, model=tiny_model()))
    elif case == "FSDP1 with LoRA on experts":
        adapted = with_lora(tiny_model("mixtral"), target_modules=[], target_parameters=["experts.down_proj"])
        with pytest.raises(gradattr.GradattrError, match="FSDP2"):
            collect(out, wrap(adapted, "FSDP1")[0])
    elif case == "FSDP1 with a weight used outside its layer":
        model = tiny_model()
        mlp = model.model.layers[0].mlp
        mlp.register_forward_hook(lambda module, inputs, output: output + module.up_proj.weight[0])
        with pytest.raises(gradattr.GradattrError, match="up_proj"):
            collect(out, wrap(model, "FSDP1")[0])
    elif case == "shares":
        shares(folder, out)
    elif case.startswith("state of "):
        sharded_state(folder, out, case.removeprefix("state of "))
    elif "kfac under " in case:
        whitened(folder, out, *case.split(" under "))
    elif case.startswith("uneven targets under "):
        uneven_targets(folder, case.split()[-1])
    elif case == "a finished run":
        finished_run(folder, out)
    elif case == "codes":
        codes(out)
    elif case == "retries in float16":
        retries_in_float16(folder, out)
    elif case == "mapped checkpoints":
        if sys.platform == "linux":
            mapped_checkpoints(folder)
    elif case == "an error on one rank":
        error_on_one_rank(out)
    elif case == "other data on one rank":
        with pytest.raises(gradattr.GradattrError, match="Rank 1.*rows"):
            collect(out, tiny_model(), UNEVEN[dist.get_rank() :: 2], parallel="ddp")
    elif dist.get_rank() == 1:
        assert len(collect(out, tiny_model())) == len(UNEVEN)


def run_cases(folder, cases):
    dist.init_process_group("gloo")
    # So that the long row's logits come in parts, on one rank and not the other.
    set_limit(pytest.MonkeyPatch(), "logits at once", 40 * VOCABULARY)
    for index, name in enumerate(cases):
        try:
            # The cases that start DeepSpeed themselves leave their own traces.
            with nullcontext() if "ZeRO" in name else process_left_alone():
                run_case(folder, folder / f"out{index}", name)
        except BaseException:
            # The other rank may be waiting for this one, so the launch has to end.
            sys.exit(f"The case {name!r} failed:\n{traceback.format_exc()}")
        with open(folder / f"results{dist.get_rank()}.jsonl", "a") as results:
            print(json.dumps([name, "ok"]), file=results)
        dist.barrier()
        gc.freeze()  # what the case imported
    dist.destroy_process_group()
