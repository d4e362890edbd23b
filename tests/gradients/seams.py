"""The internals that tests of gradients and of `doctor` reach. Each is something that the public API cannot do."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from gradattr.collection.collector import Collector
from gradattr.data import collate
from gradattr.gradients import per_example
from gradattr.gradients.attention import causal_attention
from gradattr.gradients.fused_llama import block
from gradattr.gradients.optimizer_state import find_state, load_moments
from gradattr.gradients.optimizer_state.moments import Entry
from gradattr.gradients.optimizer_state.native import write_native
from gradattr.gradients.optimizer_state.numbered import forced_names
from gradattr.gradients.transforms import Transform
from gradattr.workflows.doctor import checks

__all__ = [
    # Hundreds of shapes of window and band are too many to build a model for each.
    "causal_attention",
    # Rows show moments only through Adam's step, and so neither exactly nor one parameter at a time.
    "find_state",
    "load_moments",
    # No model has the hundreds of random layouts that are compared with a search by brute force.
    "Entry",
    "forced_names",
]


def save_as_train_does(folder, states, settings, file_bytes):
    """`train` cannot be given moments of a test's choosing, and starts a second file only after gigabytes."""
    write_native(folder, [(name, Entry(state, settings)) for name, state in states.items()], file_bytes=file_bytes)


def watch_fused_forwards(monkeypatch):
    """The number of sequences in each forward pass of a fused block. A hook would make the model's own blocks run."""
    sizes, forward = [], block.FusedBlock.forward

    def watched(self, x_TSF, inputs):
        sizes.append(x_TSF.shape[1])
        return forward(self, x_TSF, inputs)

    monkeypatch.setattr(block.FusedBlock, "forward", watched)
    return sizes


def forbid_forming(monkeypatch):
    """The rows are the same whether or not a gradient was formed on the way."""
    monkeypatch.setattr(per_example, "_DenseSink", lambda *_: pytest.fail("gradients were formed"))


def forbid_fitting(monkeypatch, name="ekfac"):
    """A second fit on the same rows would give the same numbers."""
    monkeypatch.setattr(Transform.by_name[name], "fit", lambda inputs: pytest.fail(f"{name} was fitted"))


class RanOnMeta(Exception):
    pass


def run_on_meta_device(monkeypatch, times):
    """The first batch runs `times` on the meta device, which `collect` refuses. Gives its losses' and rows' shapes."""
    shapes, meta = [], torch.device("meta")

    def launch(collector, backend, examples, group, transform, reducer):
        batch = collate(examples, group[0], backend.stop)
        assert backend.fused.may_run(batch.ids_ST)
        forward = replace(backend.forward, device=meta)
        backend = replace(backend, layer_map=replace(backend.layer_map, forward=forward))
        forward.model.to(meta)
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta device
        for _ in range(times):
            buffers = reducer.buffers(len(group[0]), meta)
            losses = backend.compute(batch, transform, reducer, buffers)
            shapes.append((losses.shape, collector.projectors[0].finish(buffers[0]).shape))
        raise RanOnMeta

    monkeypatch.setattr(Collector, "_run_group", launch)
    return shapes


def forbid_waiting_for_gpu(monkeypatch):
    """Each batch runs twice, and raises if it waits the second time. Self-checks and saving may wait."""
    run = Collector._run_group

    def launch(*arguments):
        run(*arguments)()
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = run(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        computed = result()
        return lambda: computed

    monkeypatch.setattr(Collector, "_run_group", launch)


def keep_doctors_checks(monkeypatch, *names):
    """`doctor` has no option to leave checks out, and all of them take seconds."""
    monkeypatch.setattr(checks, "_CASES", {name: checks._CASES[name] for name in names})


def wrong_norm_gradient(monkeypatch):
    """A fault of a device, as `doctor` is there to find. The self-check does not see this one."""
    summed = block.BlockCapture.summed
    monkeypatch.setattr(block.BlockCapture, "summed", lambda self, layer, key, x: summed(self, layer, key, 2 * x))


def wrong_fused_products(monkeypatch):
    """A fault that the self-check sees, so that the fused Llama backward is not taken."""
    monkeypatch.setattr(block, "product_into", lambda out, x, weight, add=False: out.zero_())
