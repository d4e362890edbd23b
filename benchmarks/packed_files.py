"""Time and peak memory of reading small files that unpack to much, and ordinary ones, at two sizes ten times apart.

    python benchmarks/packed_files.py [NAME ...]

Each file is written in one process and read in another, since a process's peak memory never falls.
"""

import argparse
import gzip
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet as pq
from data_memory import peak_megabytes

from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows
from gradattr.utils.console import format_bytes

ROW = b'{"text": "a row"}'


def text(path: Path, start: bytes, block: bytes, count: int, end: bytes) -> None:
    def pack(content: bytes) -> bytes:
        return gzip.compress(content) if path.suffix == ".gz" else pa.compress(content, "zstd", asbytes=True)

    path.write_bytes(pack(start) + pack(block) * count + pack(end))


def table(path: Path, rows: int | None = None, **columns: Any) -> None:
    content = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(content, path, row_group_size=len(content), compression="zstd", store_schema=False)
        return
    with pa.ipc.new_file(path, content.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as file:
        file.write_table(content, rows)


def repeated(count: int) -> Any:
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["a" * 4_000_000])


def one_list(path: Path, values: Any) -> None:
    table(path, text=["a row"], items=pa.ListArray.from_arrays([0, len(values)], values))


def chats(count: int) -> list[list[dict[str, str]]]:
    noise = np.random.default_rng(0)
    return [[{"role": role, "content": noise.bytes(100).hex()} for role in ("user", "assistant")] for _ in range(count)]


def chat_lines(count: int) -> bytes:
    return "".join(json.dumps({"messages": chat}) + "\n" for chat in chats(count)).encode()


FILES: dict[str, Callable[[Path, int], None]] = {
    "chats.jsonl.zst": lambda path, n: text(path, b"", chat_lines(20_000 * n), 1, b""),
    "chats.parquet": lambda path, n: table(path, messages=chats(20_000 * n)),
    "chats.arrow": lambda path, n: table(path, 1000, messages=chats(20_000 * n)),
    "repeated-cell.parquet": lambda path, n: table(path, text=repeated(6 * n)),
    "repeated-cell.arrow": lambda path, n: table(path, text=repeated(6 * n)),
    "repeated-in-a-list.parquet": lambda path, n: one_list(path, repeated(100 * n)),
    "null-rows.parquet": lambda path, n: table(path, text=pa.nulls(3_000_000 * n, pa.string())),
    "list-of-nulls.parquet": lambda path, n: one_list(path, pa.nulls(3_000_000 * n, pa.int64())),
    "one-batch.arrow": lambda path, n: table(path, text=repeated(6 * n).dictionary_decode()),
    "blank-lines.jsonl.gz": lambda path, n: text(path, ROW, b"\n" * 10**7, 50 * n, ROW),
    "empty-records.csv.zst": lambda path, n: text(path, b"text,id\na,1\n", b",\n" * 10**7, 50 * n, b""),
    "white-space.json.gz": lambda path, n: text(path, b"[" + ROW, b" " * 10**7, 50 * n, b"]"),
    "padded-rows.jsonl.zst": lambda path, n: text(path, b"", ROW + b" " * 10**7 + b"\n", 50 * n, b""),
    "endless-line.jsonl.zst": lambda path, n: text(path, b'{"text": "', b"a" * 10**7, 50 * n, b'"}'),
}


def write(path: Path, scale: int) -> None:
    FILES[path.name](path, scale)


def measure(path: Path) -> str:
    before, start = peak_megabytes(), time.process_time()
    try:
        faults = np.fromiter((bool(row.fault) for row in open_rows(path, RowOptions())), bool)
        result = "refused" if faults.any() else f"{len(faults):,} rows"
    except GradattrError:
        result = "refused"
    return f"{result}, {time.process_time() - start:.1f} s, {peak_megabytes() - before:.0f} MB"


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(FILES), metavar="NAME", help=", ".join(FILES))
    print("| File | Size, result, processor time, added memory | At ten times the content |\n|---|---|---|")
    for name in parser.parse_args().names:
        cells = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / name
                alone(write, path, scale)
                cells.append(f"{format_bytes(path.stat().st_size)}, {alone(measure, path)}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
