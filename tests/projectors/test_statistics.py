"""What holds over seeds."""

import numpy as np
import pytest
import torch

from projectors import Rademacher, Sketch
from tests.projectors.test_maps import project, random_gradients


@pytest.mark.parametrize("kind", [Sketch, Rademacher])
@pytest.mark.parametrize("shape", [(40,), (8, 200), (200, 8), (130, 150), (400, 130), (2, 70, 140)])
def test_projected_over_exact_inner_product_averages_one(kind, shape):
    shapes = {"block": shape} | {f"other{i}": (200, 200) for i in range(7) if kind is Sketch}
    # A common offset makes a missing or repeated sign show up as bias.
    pair = {"block": random_gradients({"block": shape}, 2)["block"] + 1.5}
    exact = pair["block"][0].flatten() @ pair["block"][1].flatten()
    ratios = [float(torch.dot(*project(kind(shapes, 64, seed), pair)) / exact) for seed in range(80)]
    assert np.mean(ratios) == pytest.approx(1, abs=3.5 * np.std(ratios) / 80**0.5 + 1e-6)
    assert np.std(ratios) < 0.35


@pytest.mark.parametrize("kind", [Sketch, Rademacher])
def test_seeds_and_blocks_have_streams_of_their_own(kind):
    shapes = {"a": (30, 100), "b": (30, 100)}
    gradient = random_gradients(shapes, 1)["a"]
    outputs = torch.cat([project(kind(shapes, 2048, seed), {name: gradient}) for seed in (0, 1) for name in shapes])
    cosines = torch.nn.functional.normalize(outputs) @ torch.nn.functional.normalize(outputs).T
    assert (cosines - torch.eye(4)).abs().max() < 0.09


def test_outlier_features_at_a_regular_stride_do_not_always_collide():
    shapes = {f"layer{i}": (512, 512) for i in range(16)}
    pair = torch.zeros(2, 512, 512)
    pair[0, :, 0] = pair[1, :, 256] = 512**-0.5
    products = [torch.dot(*project(Sketch(shapes, 256, seed), {"layer0": pair})).item() for seed in range(100)]
    assert np.median(np.abs(products)) < 256**-0.5


def test_the_mix_evens_out_a_single_huge_coordinate():
    spike = torch.eye(100)[:1]
    output = project(Sketch({"norm": (100,)}, 1000, 0), {"norm": spike})
    assert output.norm() == pytest.approx(1, abs=1e-5) and output.abs().max() <= (2 / 1000) ** 0.5 + 1e-6
