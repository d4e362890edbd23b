"""Opens and writes compressed files, and limits how much data a small file may expand to. All readers use it."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, BinaryIO

from gradattr.errors import GradattrError

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")

# A file may expand to a base amount, plus an amount for each byte on disk. Real text compresses 3 to 20 times.
BASE_BYTES, BYTES_PER_FILE_BYTE = 256_000_000, 1_000
BASE_LINES, LINES_PER_FILE_BYTE = 2_000_000, 10

_BUFFER_BYTES = 1 << 16


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


# Compression is detected from the content, because browsers decompress a .gz file but keep its name.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,  # the level, then the start of a block or of the end
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # a frame, or the skippable one that pzstd puts first
}


def without_compression(path: Path) -> Path:
    """Remove a compression suffix, so that rows.jsonl.gz becomes rows.jsonl."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


@contextmanager
def compressing(file: BinaryIO, out: Path) -> Iterator[Any]:
    """Yield a stream that writes to `file`, compressed as the suffix of `out` says. The output is reproducible."""
    suffix = out.suffix.lower()
    if suffix in (".gz", ".gzip"):
        stream: Any = gzip.GzipFile("", "wb", 6, file, mtime=0)
    elif suffix in (".bz2", ".xz"):
        stream = (bz2 if suffix == ".bz2" else lzma).open(file, "wb")
    elif suffix in COMPRESSED:
        import pyarrow

        # pyarrow closes the file that it is given, which the caller still needs.
        stream = pyarrow.CompressedOutputStream(open(file.fileno(), "wb", closefd=False), "zstd")  # noqa: SIM115
    else:
        stream = nullcontext(file)
    with stream as opened:
        yield opened


class SizeLimit:
    """Counts the bytes and lines that come out of a file, and raises an error if there are implausibly many.

    `file_bytes` is how much of the file on disk has been read. The limits grow with it.
    """

    def __init__(self, name: str, file_bytes: int = 0) -> None:
        self._name = name
        self.file_bytes = file_bytes
        self._size = 0
        self._lines = 0

    def add(self, size: int = 0, lines: int = 0) -> None:
        """Add to the totals, and check them."""
        self._size += size
        self._lines += lines
        if size:
            self.check(self._size)
        if self._lines > BASE_LINES + LINES_PER_FILE_BYTE * self.file_bytes:
            raise self._error(f"{BASE_LINES:,} lines or rows, plus {LINES_PER_FILE_BYTE}")

    def check(self, size: int) -> None:
        """Check a number of bytes without adding it to the total."""
        if size > BASE_BYTES + BYTES_PER_FILE_BYTE * self.file_bytes:
            raise self._error(f"{BASE_BYTES // 10**6} MB, plus {BYTES_PER_FILE_BYTE:,} bytes")

    def _error(self, limit: str) -> GradattrError:
        return GradattrError(
            f"{self._name} unpacks to more than the limit of {limit} for each byte of the file. "
            "If the data really is this repetitive, save it as uncompressed JSON Lines."
        )


class _CountingStream(io.RawIOBase):
    """Reads from `stream`, which decompresses `file`, and reports the bytes of both to `limit`."""

    def __init__(self, stream: Any, file: IO[bytes], limit: SizeLimit) -> None:
        self._stream, self._file, self._limit = stream, file, limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer)
        self._limit.file_bytes = self._file.tell()
        self._limit.add(size)
        return size


def _find_decompressor(file: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    head = file.read(8)
    file.seek(0)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)


@contextmanager
def open_decompressed(name: str, path: Path) -> Iterator[tuple[IO[bytes], SizeLimit]]:
    """Yield the decompressed bytes and their SizeLimit. The stream counts bytes, and the caller must count lines."""
    limit = SizeLimit(name)
    try:
        with path.open("rb") as file:
            opener = _find_decompressor(file)
            with opener(file) if opener else file as stream:
                yield io.BufferedReader(_CountingStream(stream, file, limit), _BUFFER_BYTES), limit
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise GradattrError(f"{name} cannot be read: {error}. Check that the file is complete.") from None


@contextmanager
def decompressed_path(name: str, path: Path) -> Iterator[str]:
    """Yield a path that allows random access: the file itself, or a temporary copy if it is compressed."""
    with path.open("rb") as file:
        decompressor = _find_decompressor(file)
    if not decompressor:
        yield str(path)
        return
    with tempfile.NamedTemporaryFile(prefix="gradattr-") as copy:
        with open_decompressed(name, path) as (stream, _):
            shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name
