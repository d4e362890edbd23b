"""Each projector is the documented linear map, whichever way a gradient is handed over."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from projectors import Rademacher, Sketch, Whole
from projectors.fold import Fold, wrapped
from projectors.rademacher import sign_block
from projectors.randomness import random_words, stream_key
from projectors.sketch import fold_widths
from tests.projectors import reference

SHAPES = {"tall": (700, 150), "wide": (130, 400), "thin": (4, 300), "vector": (50,), "experts": (3, 60, 140)}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def project(projector, gradients, device="cpu"):
    buffer = projector.zeros(len(next(iter(gradients.values()))), device)
    for name, gradient in gradients.items():
        projector.add_dense(buffer, name, gradient.to(device))
    return projector.finish(buffer).cpu()


def random_gradients(shapes, rows):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(rows, *shape, generator=generator) for name, shape in shapes.items()}


def assert_near(actual, expected):
    assert np.linalg.norm(np.asarray(actual) - np.asarray(expected)) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [1, 37, 64, 1200])
def test_sketch_is_the_documented_map(dim, device):
    gradients = random_gradients(SHAPES, 2)
    widths = fold_widths(SHAPES, dim)
    expected = [reference.sketch({n: g[i].numpy() for n, g in gradients.items()}, widths, dim, 5) for i in range(2)]
    assert_near(project(Sketch(SHAPES, dim, 5), gradients, device), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block_size", [1, 7, 512])
def test_rademacher_is_the_documented_map_at_any_block_size(block_size, device):
    shapes = {"a": (5, 9), "b": (11,)}
    gradients = random_gradients(shapes, 3)
    expected = sum(
        g.flatten(1).numpy() @ reference.rademacher_rows(reference.key(2, 70, n, "rademacher"), 0, g[0].numel(), 70)
        for n, g in gradients.items()
    )
    assert_near(project(Rademacher(shapes, 70, 2, block_size), gradients, device), expected / 70**0.5)


def test_whole_is_the_concatenation():
    gradients = random_gradients(SHAPES, 2)
    assert torch.equal(project(Whole(SHAPES), gradients), torch.cat([g.flatten(1) for g in gradients.values()], 1))


@given(
    sides=st.tuples(*[st.sampled_from([1, 8, 129, 200, 333])] * 2),
    tokens=st.sampled_from([1, 5, 150]),
    dim=st.sampled_from([3, 16, 500]),
    kind=st.sampled_from(["sketch", "whole"]),
)
def test_factors_and_lookups_equal_the_gradient_they_stand_for(sides, tokens, dim, kind):
    shapes = {"before": (3,), "weight": sides}
    projector = Sketch(shapes, dim, 0) if kind == "sketch" else Whole(shapes)
    left, right = random_gradients({0: (tokens, sides[0]), 1: (tokens, sides[1])}, 2).values()
    ids = left.argmax(-1)
    one_hot = torch.nn.functional.one_hot(ids, sides[0]).float()
    for add, given_left, matrix in [(projector.add_factors, left, left), (projector.add_lookup, ids, one_hot)]:
        buffer = projector.zeros(3, "cpu")
        add(buffer[1:], "weight", given_left, right)
        assert not buffer[0].any()
        assert_near(projector.finish(buffer)[1:], project(projector, {"weight": matrix.mT @ right}))


@given(size=st.integers(1, 90), width=st.integers(1, 40), axis=st.sampled_from([-1, -2]), signed=st.booleans())
def test_the_cpu_and_gpu_routes_of_a_fold_agree_and_fill_buckets_evenly(size, width, axis, signed):
    fold = Fold((0,), size, width, signed=signed)
    x = torch.eye(size)[None]
    by_blocks, by_gather = (
        wrapped(route(torch.zeros(1, size, 2 * width).transpose(axis, -1), x, axis), axis)
        for route in (fold._add_by_blocks, fold._add_by_gather)
    )
    assert torch.equal(by_blocks, by_gather)
    loads = by_blocks.transpose(axis, -1).abs().sum(1)
    assert loads.sum() == size and loads.max() - loads.min() <= 1


def test_random_words_are_splitmix64():
    # The generator's published first outputs for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [value % 2**64 for value in random_words(1234567, torch.arange(3)).tolist()] == expected


@pytest.mark.parametrize("first", [2**31 - 1, 2**32 - 1, 2**40])
def test_offsets_past_32_bits_are_right(first):
    block = sign_block(stream_key("a"), first, 3, 130, torch.device("cpu"))
    assert np.array_equal(block, reference.rademacher_rows(reference.key("a"), first, 3, 130))
    assert Whole({"a": (first,), "b": (first, 2)}).dim == 3 * first


def test_a_lookup_past_32_bits_lands_where_it_should():
    shapes, dim = {"table": (2**20, 2**13)}, 2**19
    assert fold_widths(shapes, dim) == shapes
    sketch = Sketch(shapes, dim, 0)
    buffer = sketch.zeros(1, "cpu")
    sketch.add_lookup(buffer, "table", torch.tensor([[2**20 - 1]]), torch.eye(2**13)[None, -1:])
    last = 2**33 - 1
    shift = (reference.word(reference.key(0, dim, "table", "outputs", "shifts"), last // dim) >> 1) % dim
    assert buffer[0].nonzero().item() == (last + shift) % dim


def test_a_seed_keeps_giving_the_same_projection():
    """Stores outlive releases. If this fails, the map needs a new version, not new numbers here."""
    shapes = {"embed": (3000, 200), "mlp": (200, 500), "lora": (8, 200), "norm": (200,)}
    gradients = {n: (torch.arange(np.prod(s)) % 7 - 3.0).view(1, *s) for n, s in shapes.items()}
    assert_near(project(Sketch(shapes, 32, 0), gradients)[0, :3], [204.3539, -121.9796, 464.5448])
    assert_near(project(Rademacher(shapes, 32, 0), gradients)[0, :3], [168.645, -747.0583, -249.6087])
    llama = {"embed": (49152, 576)} | {f"{i}": [(576, 576), (192, 576), (1536, 576)][i % 3] for i in range(210)}
    assert list(fold_widths(llama, 8192).values())[:4] == [(1104, 576), (160, 80), (192, 80), (192, 96)]
    assert list(fold_widths(llama, 131072).values())[:4] == [(17456, 576), (576, 576), (192, 576), (1536, 576)]
    deep = {f"{i}": (8192, 8192) for i in range(560)} | {"lora": (128, 8192)}
    assert set(fold_widths(deep, 8192).values()) == {(512, 256), (128, 8192)}


def test_the_package_needs_torch_alone():
    code = "import sys, projectors; sys.exit(bool({'gradattr', 'transformers', 'scipy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", DEVICES)
def test_a_fold_adds_each_coordinate_to_its_bucket(dtype, device):
    fold = Fold((0, "matrix"), 203, 48, signed=True)
    x = torch.randn(2, 5, 203, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = torch.zeros(2, 5, 48).index_add_(2, fold.bucket(torch.arange(203)), x.float() * fold.signs)
    assert fold(x.to(device)).dtype == torch.float32
    assert torch.allclose(fold(x.to(device)).cpu(), expected, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [Sketch, Rademacher])
def test_half_precision_factors_are_summed_in_float32(kind, device):
    projector, random = kind({"w": (300, 200)}, 16, 0), torch.Generator().manual_seed(0)
    left, right = (torch.randn(9, 2, side, generator=random).bfloat16().transpose(0, 1) for side in (300, 200))
    ours, expected = projector.zeros(2, device), projector.zeros(2, "cpu")
    projector.add_factors(ours, "w", left.to(device), right.to(device))
    projector.add_dense(expected, "w", left.float().mT @ right.float())
    assert torch.allclose(projector.finish(ours).cpu(), projector.finish(expected), rtol=1e-4, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("has_triton", [True, False])
@pytest.mark.parametrize(
    "dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2**-8), (torch.float16, 2**-8)], ids=str
)
def test_a_wide_sketch_on_a_gpu_is_that_of_a_cpu_to_rounding(dtype, tolerance, has_triton, monkeypatch):
    if not has_triton:
        monkeypatch.setattr("projectors.fold._has_triton", lambda device: False)
    shapes = {"folded": (3001, 1500), "one side whole": (700, 2000)} | {str(n): (2000, 2000) for n in range(30)}
    projector, random = Sketch(shapes, 8192, 0), torch.Generator().manual_seed(0)
    ours, expected = projector.zeros(3, "cuda"), projector.zeros(3, "cpu")
    for name in list(shapes)[:2]:
        left, right = (torch.randn(37, 3, side, generator=random).to(dtype).transpose(0, 1) for side in shapes[name])
        projector.add_factors(ours, name, left.cuda(), right.cuda())
        projector.add_dense(expected, name, left.float().mT @ right.float())
    ours, expected = projector.finish(ours).cpu(), projector.finish(expected)
    assert (ours - expected).norm() < tolerance * expected.norm()
