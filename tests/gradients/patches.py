"""Monkeypatches that let the tests of gradients observe what the collected rows cannot show."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from gradattr.collection.collector import Collector
from gradattr.data import collate
from gradattr.gradients import per_example
from gradattr.gradients.fused_llama import block
from gradattr.gradients.transforms import Transform
from tests.collector_internals import is_checking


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

    run_group = Collector._run_group

    def launch(collector, backend, examples, group, transform, reducer):
        if is_checking():
            return run_group(collector, backend, examples, group, transform, reducer)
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
