"""Rows of a low-bit store are rounded where they are computed."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import gradattr
from gradattr.data import RowFlag
from gradattr.gradients import reducers
from gradattr.models.memory import download
from gradattr.store.number_formats import NUMBER_FORMATS
from tests.collector_internals import is_checking
from tests.exact import assert_rows_equal, whole_rows
from tests.store.making import facts_for, make_header, shards_of, writer_for
from tests.store.plain import BITS, rounded
from tests.tiny import tiny_model, token_rows

each_format = pytest.mark.parametrize("number_format", BITS)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def in_torch(rows, number_format, device):
    codec = NUMBER_FORMATS[number_format]
    return codec.downloaded(
        [column.cpu().numpy() for column in codec.on_device(torch.from_numpy(rows).to(device), torch)]
    )


@each_device
@each_format
@pytest.mark.parametrize("dim", [1, 2, 7, 9, 301, 40_003])
def test_torch_rounds_rows_of_any_width_and_size_as_plain_numpy_does(device, number_format, dim):
    sizes = np.array([[1], [1e-9], [0], [1e-42], [1e-30], [1e30], [5e37], [1], [1]])
    rows = np.float32(np.random.default_rng(dim).normal(size=(9, dim)) * sizes)
    rows[7, 1:], rows[8, ::2] = 0, -0.0
    given, expected = rows.copy(), rounded(rows, number_format)
    coded = in_torch(rows, number_format, device)
    assert np.array_equal(rows, given)
    assert np.allclose(
        NUMBER_FORMATS[number_format].decode(coded.codes, dim) * coded.scales[:, None], expected, 1e-9, 0
    )
    assert np.allclose(coded.norms, np.linalg.norm(np.float64(rows), axis=1), 1e-9, 0)
    errors = np.linalg.norm(expected - rows, axis=1) / coded.norms.clip(1e-300)
    assert np.allclose(coded.roundings, errors, 1e-6, 1e-7)


@each_device
@each_format
def test_codes_and_floats_give_the_same_shard_with_bad_rows_flagged_and_zeroed(tmp_path, device, number_format):
    vectors = {dim: np.random.default_rng(dim).normal(size=(6, dim)).astype(np.float32) for dim in (13, 8)}
    vectors[13][1, 3], vectors[8][2, 0], vectors[8][4] = np.nan, np.inf, -np.inf
    coded = {dim: in_torch(rows, number_format, device) for dim, rows in vectors.items()}
    header, flags = make_header((13, 8), number_format=number_format), [0, 0, 0, RowFlag.NO_LABELS, 0, 0]
    for name, given in (("floats", vectors), ("codes", coded)):
        with writer_for(tmp_path / name, 6, header, shard_rows=4) as writer:
            writer.add(np.arange(6), given, facts_for(range(6), flags))
            store = writer.finish()
        assert store.facts().flags.tolist() == [0, 8, 8, 2, 8, 0]
        for dim, rows in vectors.items():
            (found,) = store.blocks(dim)
            assert not found[1:5].any() and np.allclose(found[::5], rounded(rows[::5], number_format), 1e-6, 0)
    for pair in zip(shards_of(tmp_path / "floats"), shards_of(tmp_path / "codes"), strict=True):
        first, second = map(load_file, pair)
        assert all(np.allclose(first[name], second[name], 1e-9, 0) for name in first)


@each_device
@each_format
def test_only_codes_are_downloaded_for_such_a_store_and_floats_for_its_targets(
    tmp_path, monkeypatch, device, number_format
):
    model, rows = tiny_model().to(device), token_rows(6)
    options = {"projector": "sketch", "proj_dim": 64}
    floats = whole_rows(tmp_path, model, rows, **options)
    seen = watch_downloads(monkeypatch)
    places = {"out": tmp_path / "train", "target_out": tmp_path / "target.npy"}
    train, target = gradattr.collect(model, rows, target=rows[:1], store_dtype=number_format, **places, **options)
    assert seen == {(torch.uint8, 8 * BITS[number_format]), (torch.float32, 64)}
    # A GPU adds in no fixed order, so a number on the edge between two levels may fall either way.
    assert_rows_equal(train, rounded(floats, number_format), 1e-5 if device == "cpu" else 0.05)
    assert_rows_equal(target, floats[:1], 2e-3)


@each_format
def test_rounding_never_asks_the_device_for_a_value(number_format):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises there."""
    coded = NUMBER_FORMATS[number_format].on_device(torch.empty(300, 131_075, device="meta"), torch)
    assert [column.device.type for column in coded] == ["meta"] * 4
    assert coded.codes.shape == (300, np.ceil(131_075 * BITS[number_format] / 8))


@pytest.mark.gpu
@each_format
def test_rounding_never_waits_for_a_gpu(number_format):
    rows, codec = torch.randn(300, 131_075, device="cuda"), NUMBER_FORMATS[number_format]
    torch.cuda.set_sync_debug_mode("error")
    try:
        arrays = download(*codec.on_device(rows, torch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.allclose(codec.downloaded(arrays()).norms, rows.double().norm(dim=1).cpu().numpy())


def watch_downloads(monkeypatch):
    """Record the type and width of each matrix that leaves the device."""
    seen = set()

    def watched(*tensors):
        seen.update((tensor.dtype, tensor.shape[1]) for tensor in tensors if tensor.ndim == 2 and not is_checking())
        return download(*tensors)

    monkeypatch.setattr(reducers, "download", watched)
    return seen
