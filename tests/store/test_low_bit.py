"""Stores of 8, 4 and 1 bits a number."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import gradattr
from gradattr import GradattrError, open_store
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.write_plan import bytes_needed
from tests.store.making import (
    add_rows,
    collect,
    facts_for,
    flip_byte,
    make_header,
    series_header,
    series_of,
    shards_of,
    store_of,
    vectors_for,
    writer_for,
)
from tests.store.plain import BITS, rounded
from tests.store.test_format import documented_reader

FROZEN = Path(__file__).parent / "low_bit"
FROZEN_ROWS = np.float32(np.sin(np.arange(44) ** 2).reshape(4, 11) * [[1], [0], [1e-9], [1e6]])
each_format = pytest.mark.parametrize("number_format", BITS)


def same(found, expected):
    return np.allclose(found, expected, rtol=1e-6, atol=0)


@each_format
@pytest.mark.parametrize("dim", [1, 2, 7, 8, 9, 301])
def test_rows_of_any_width_and_size_read_as_plain_numpy_rounds_them(number_format, dim):
    rows = vectors_for(7, dim) * np.float32([[1], [1e-9], [1e6], [0], [1e-30], [1e30], [1]])
    rows[6, 1:] = 0
    store = store_of("s", rows, number_format=number_format)
    assert same(np.asarray(store), rounded(rows, number_format))
    assert same(documented_reader()("s"), rounded(rows, number_format))
    rows = rows.astype(np.float64)
    assert same((np.asarray(store) * rows).sum(axis=1), (rows**2).sum(axis=1))
    for shard in map(load_file, shards_of("s")):
        item = rows[shard["row"]]
        assert shard[f"values.{dim}"][0].nbytes == np.ceil(dim * BITS[number_format] / 8)
        assert same(shard[f"norm.{dim}"], np.linalg.norm(item, axis=1))
        errors = np.linalg.norm(rounded(item, number_format) - item, axis=1)
        assert np.allclose(shard[f"rounding.{dim}"], errors / shard[f"norm.{dim}"].clip(1e-300), atol=1e-7)


@pytest.mark.parametrize("number_format, least", [("int8", 0.00004), ("int4", 0.0096), ("int1", np.pi / 2 - 1)])
def test_gaussian_rows_lose_hardly_more_than_with_the_best_levels(number_format, least):
    rows = vectors_for(3, 131072)
    errors = np.asarray(store_of("s", rows, number_format=number_format)) - rows
    assert (errors**2).sum() / (rows**2).sum() == pytest.approx(least, abs=0.0002 if least < 0.001 else 0.003)


@each_format
def test_a_frozen_store_still_opens_and_can_be_appended_to(number_format):
    expected = rounded(FROZEN_ROWS, number_format)
    assert same(open_store(FROZEN / number_format), expected)
    assert same(documented_reader()(FROZEN / number_format), expected)
    shutil.copytree(FROZEN / number_format, "s")
    store, computed = collect("s", 5, make_header((11,), number_format=number_format))
    assert computed == [4] and same(np.asarray(store)[:4], expected)


@each_format
def test_parts_resuming_appending_and_repair_give_the_same_rows(number_format):
    header = make_header((13, 8), number_format=number_format)
    with writer_for("s", 7, header, part=(1, 2)) as writer:
        add_rows(writer, [4, 0], header)
    assert collect("s", 7, header, part=(2, 2)) == (None, [1, 3, 5])
    assert collect("s", 7, header)[1] == [2, 6]
    assert collect("s", 9, header)[1] == [7, 8]
    flip_byte(shards_of("s")[-1], -1)
    with pytest.raises(GradattrError, match=r"row 8\b"):
        gradattr.info("s", verify=True)
    store, computed = collect("s", 9, header)
    assert computed == [7, 8] and f"9 x 13, 8, {number_format}" in gradattr.info("s", verify=True)
    for dim in store.dims:
        assert same(np.vstack(list(store.blocks(dim))), rounded(vectors_for(9, dim), number_format))
    with pytest.raises(GradattrError, match=f"--store-dtype: {number_format}.*float16"):
        collect("s", 9, make_header((13, 8), number_format="float16"))


def test_an_exported_series_scores_as_its_store_does():
    arrays = [vectors_for(6, 37, seed) for seed in (0, 1)]
    store = series_of("s", arrays, series_header("ab", [1, 2], dims=(37,), number_format="int1"))
    targets = series_of("t", [rows[:2] for rows in arrays], series_header("ab", dims=(37,)))
    gradattr.export(store, out="first.npy")
    gradattr.export("first.npy", out="e.npy")
    assert same(np.load("e.checkpoint-0.npy"), rounded(arrays[0], "int1"))
    assert "float32 from int1" in gradattr.info("e.npy", verify=True)
    stored, exported = gradattr.score(store, targets), gradattr.score("e.npy", targets)
    assert np.allclose(exported, stored, atol=1e-6) and np.allclose(exported.errors(), stored.errors(), atol=1e-5)
    with pytest.raises(GradattrError, match="e.npy.*int1"):
        gradattr.score(targets, "e.npy")


@each_format
def test_the_disk_estimate_counts_bits(number_format):
    header = make_header((131072 // BITS[number_format],), number_format=number_format)
    assert bytes_needed(header, 20, "s") == bytes_needed(make_header((8192,), number_format="float16"), 20, "s")
    collect("s", 20, header, shard_rows=None)
    assert shards_of("s")[0].stat().st_size == pytest.approx(bytes_needed(header, 20, "s"), rel=0.03)


@each_format
def test_a_npy_file_that_is_appended_to_or_repaired_is_not_rounded_twice(number_format):
    header, flags = make_header((13, 8), number_format=number_format), [0, 2, 0, 0, 0, 0, 0]

    def run(out, count):
        with writer_for(out, count, header) as writer:
            rows = writer.pending()
            writer.add(rows, {dim: vectors_for(7, dim)[rows] for dim in (13, 8)}, facts_for(rows, flags))
            writer.finish()
        return rows.tolist()

    run("whole.npy", 7)
    run("s.npy", 4)
    assert run("s.npy", 7) == [4, 5, 6]
    os.truncate("s.npy", os.path.getsize("s.npy") - 1)
    assert run("s.npy", 7) == [6]
    for suffix in (".npy", ".npy.record", ".8.npy", ".8.npy.record"):
        assert Path("s" + suffix).read_bytes() == Path("whole" + suffix).read_bytes()
    assert same(np.load("s.npy")[2:], rounded(vectors_for(7, 13)[2:], number_format))


@pytest.mark.parametrize("number_format", NUMBER_FORMATS)
@pytest.mark.parametrize("xp", [np, torch])
def test_rows_that_were_prepared_on_their_device_give_the_same_store(number_format, xp):
    rows, flags, item = vectors_for(4, 13), [0, 2, 0, 0], NUMBER_FORMATS[number_format]
    rows[2, 5] = np.inf
    with np.errstate(invalid="ignore"):
        arrays = [np.asarray(part) for part in item.on_device(xp.asarray(rows.copy()), xp)]
    assert arrays[0].nbytes == 4 * item.transfer_bytes(13)
    with writer_for("s", 4, make_header((13,), number_format=number_format)) as writer:
        writer.add(np.arange(4), {13: item.downloaded(arrays)}, facts_for(range(4), flags))
        for array in arrays:
            array[:] = 0
        store = writer.finish()
    assert same(store, store_of("plain", rows, flags=flags, number_format=number_format))
    assert store.facts().flags.tolist() == [0, 2, 8, 0]


def test_whole_gradients_are_not_rounded():
    with pytest.raises(GradattrError, match="--store-dtype int4.*--projector none"):
        collect("s", header=make_header(kind="none", number_format="int4"))
    assert not list(Path().iterdir())
