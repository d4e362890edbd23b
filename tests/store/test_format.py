import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from gradattr import GradattrError, open_store
from gradattr.store.reader import read_header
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

TRUNCATED, NO_LABELS = 1, 2
FROZEN = Path(__file__).parent / "version1"
FROZEN_ROWS = np.array([[1, -2, 0.5, 0], [0, 0, 0, 0], [3 * 2.0**-100, 0, 0, -(2.0**-98)], [2.0**20, 1, 2, 3]])


def documented_reader():
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    code, unpacking = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(code.splitlines()) <= 22
    names = {}
    exec(code + unpacking, names)
    return names["read_store"]


@pytest.mark.parametrize("name", ["folder", "rows.npy"])
def test_a_store_of_version_1_still_opens(name):
    store = open_store(FROZEN / name)
    assert np.array_equal(np.asarray(store), FROZEN_ROWS)
    assert np.array_equal(np.vstack(list(store.blocks(2))), FROZEN_ROWS[:, :2])
    assert store.header == make_header((4, 2), number_format="float16")
    facts = store.facts()
    assert facts.preview == ["text é0", "text é1", "text é2", "text é3"]
    assert (facts.flags.tolist(), facts.tokens.tolist()) == ([0, 2, 0, 1], [10, 11, 12, 13])
    assert store.attachments["v"].tolist() == [0.5, 2]


@pytest.mark.parametrize("name", ["folder", "rows.npy"])
def test_a_store_of_version_1_can_be_appended_to(tmp_path, name):
    shutil.copytree(FROZEN, tmp_path / "copy")
    header, attachments = make_header((4, 2), number_format="float16"), {"v": np.float32([0.5, 2])}
    store, computed = collect(tmp_path / "copy" / name, 5, header, attachments=attachments)
    assert computed == [4]
    assert np.array_equal(np.asarray(store)[:4], FROZEN_ROWS)


def test_the_documented_reader_reads_stores(tmp_path):
    read_store, header = documented_reader(), make_header((8, 4), number_format="float16")
    collect(tmp_path / "s", 7, header)
    collect(tmp_path / "s", 11, header)
    assert np.array_equal(read_store(tmp_path / "s"), vectors_for(11))
    assert np.array_equal(read_store(tmp_path / "s", 4), vectors_for(11, 4))
    assert np.array_equal(read_store(FROZEN / "folder"), FROZEN_ROWS)
    series = [vectors_for(5, seed=seed) for seed in (0, 1)]
    series_of(tmp_path / "series", series, series_header("ab"))
    assert np.array_equal([read_store(tmp_path / "series", checkpoint=at) for at in (0, 1)], series)
    shards_of(tmp_path / "s")[0].unlink()
    with pytest.raises(ValueError, match="unfinished"):
        read_store(tmp_path / "s")


def test_a_npy_result_is_what_numpy_would_save_with_a_safetensors_record(tmp_path):
    collect(tmp_path / "s.npy", header=make_header((8, 4)))
    assert {path.name for path in tmp_path.iterdir()} == {"s.npy", "s.npy.record", "s.4.npy", "s.4.npy.record"}
    np.save(tmp_path / "numpy.npy", vectors_for(10))
    assert (tmp_path / "s.npy").read_bytes() == (tmp_path / "numpy.npy").read_bytes()
    assert np.array_equal(np.load(tmp_path / "s.4.npy"), vectors_for(10, 4))
    norms = load_file(tmp_path / "s.npy.record")["norm.8"]
    assert np.allclose(norms, np.linalg.norm(vectors_for(10), axis=1))


@pytest.mark.parametrize("name", ["s", "s.npy"])
@given(count=st.integers(1, 30), dim=st.integers(1, 9), shuffle=st.integers(0, 99), block=st.integers(1, 400))
def test_rows_come_back_in_order_however_they_were_written(tmp_path_factory, name, count, dim, shuffle, block):
    vectors = vectors_for(count, dim)
    store = store_of(tmp_path_factory.mktemp("s") / name, vectors, shuffle=shuffle, number_format="float16")
    with patch("gradattr.store.shard.BLOCK_BYTES", block):
        blocks = list(store.blocks())
    assert np.array_equal(np.vstack(blocks), vectors)
    assert all(len(rows) == 1 or rows.nbytes <= block for rows in blocks)
    wanted = np.random.default_rng(shuffle).integers(0, count, 5)
    for column, values in vars(store.facts(wanted)).items():
        assert list(values) == list(getattr(facts_for(wanted), column))


@pytest.mark.parametrize("number_format", ["float16", "float32"])
@pytest.mark.parametrize("size", [1e-9, 1e6, 1e-30, 1e30])
def test_rows_of_any_size_survive_storage(tmp_path, size, number_format):
    rows = (np.random.default_rng(0).normal(size=(6, 64)) * size).astype(np.float32)
    stored = np.asarray(store_of(tmp_path / "s", rows, number_format=number_format), np.float64)
    assert np.allclose(stored, rows, rtol=2.0**-11, atol=0)
    first = load_file(shards_of(tmp_path / "s")[0])
    assert np.allclose(first["norm.64"], np.linalg.norm(stored[first["row"]], axis=1), rtol=1e-6, atol=0)


def test_the_ends_of_float32_survive_half_precision(tmp_path):
    limits = np.finfo(np.float32)
    rows = np.float32([[limits.max, -limits.max], [limits.smallest_subnormal, 0]])
    assert np.allclose(store_of(tmp_path / "s", rows, number_format="float16"), rows, rtol=2.0**-10, atol=0)


def test_bad_rows_are_flagged_and_stored_as_zeros(tmp_path):
    rows = np.float32([[1, np.nan], [np.inf, 1], [1, 2], [3, 4]])
    store = store_of(tmp_path / "s", rows, flags=[0, TRUNCATED, NO_LABELS, TRUNCATED])
    assert np.asarray(store).tolist() == [[0, 0], [0, 0], [0, 0], [3, 4]]
    assert store.facts().flags.tolist() == [8, 9, 2, 1]


def test_any_text_is_kept_up_to_the_limit(tmp_path):
    store = store_of(tmp_path / "s.npy", vectors_for(4), texts=["", "日本語\0", "\ud800", "x" * 5000])
    assert store.facts().preview == ["", "日本語\0", "\\ud800", "x" * 4096]
    with pytest.raises(GradattrError, match="s.npy.*3"):
        store.facts([-1])


@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_a_half_written_store_is_refused_but_has_a_header(tmp_path, name):
    with writer_for(tmp_path / name) as writer:
        add_rows(writer, [0, 5])
    with pytest.raises(GradattrError, match=f"{name}.*unfinished"):
        open_store(tmp_path / name)
    assert read_header(tmp_path / name) == make_header()


@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_a_moved_store_works(tmp_path, name):
    collect(tmp_path / "here" / name)
    (tmp_path / "here").rename(tmp_path / "there")
    assert np.array_equal(open_store(tmp_path / "there" / name), vectors_for(10))
    assert collect(tmp_path / "there" / name)[1] == []


@pytest.mark.parametrize("name", ["s", "s.npy"])
def test_no_altered_byte_goes_unnoticed(tmp_path, name):
    collect(tmp_path / name, 2, attachments={"v": np.ones(2)})
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        size = path.stat().st_size
        for at in sorted({*range(0, size, 37), *range(max(0, size - 250), size, 3)}):
            flip_byte(path, at)
            with pytest.raises(GradattrError):
                store = open_store(tmp_path / name)
                np.asarray(store), store.attachments
            flip_byte(path, at)


def test_a_store_that_is_replaced_while_open_is_not_mixed_with_its_successor(tmp_path):
    store, _ = collect(tmp_path / "s.npy")
    collect(tmp_path / "s.npy", header=make_header(seed=1), overwrite=True)
    with pytest.raises(GradattrError, match="s.npy"):
        np.asarray(store)


def test_shards_of_another_store_are_refused(tmp_path):
    collect(tmp_path / "a")
    collect(tmp_path / "seed", header=make_header(seed=1))
    collect(tmp_path / "data", hashes=np.arange(10))
    for other in ("seed", "data"):
        shards_of(tmp_path / "a")[0].write_bytes(shards_of(tmp_path / other)[0].read_bytes())
        with pytest.raises(GradattrError, match=str(tmp_path / "a")):
            open_store(tmp_path / "a")


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document.update(version=2),
        lambda document: document["content"]["header"].update(number_format="int3"),
    ],
)
def test_a_later_format_asks_for_an_upgrade_and_is_never_replaced(tmp_path, change):
    collect(tmp_path / "s")
    document = json.loads((tmp_path / "s/header.json").read_text())
    change(document)
    document["checksum"] = xxhash.xxh3_64_hexdigest(
        json.dumps(document["content"], sort_keys=True, separators=(",", ":")).encode()
    )
    (tmp_path / "s/header.json").write_text(json.dumps(document))
    for attempt in (open_store, lambda path: collect(path, overwrite=True)):
        with pytest.raises(GradattrError, match="header.json.*(version 2|int3)"):
            attempt(tmp_path / "s")


def test_descriptions_past_the_limits_are_refused(tmp_path):
    collect(tmp_path / "s")
    (tmp_path / "s/header.json").write_text("[" * 100_000)
    with pytest.raises(GradattrError, match="header.json"):
        open_store(tmp_path / "s")
    with open(tmp_path / "s/header.json", "wb") as file:
        file.truncate(64_000_001)
    with pytest.raises(GradattrError, match="64,000,000"):
        open_store(tmp_path / "s")
    with pytest.raises(GradattrError, match=r"\b32\b"):
        collect(tmp_path / "deep", header=replace(make_header(), data={"a": json.loads("[" * 40 + "]" * 40)}))


def test_stores_and_scoring_do_not_load_torch():
    code = "import sys, gradattr; gradattr.score, gradattr.select, gradattr.info, gradattr.export"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
