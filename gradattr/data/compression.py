"""The bytes of a file that may be compressed, and the limit on what a small file may unpack to."""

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

# Any file may unpack to this much, and to so much more for each of its own bytes. Real text packs 3 to 20 times.
FREE_BYTES, BYTES_A_BYTE = 256_000_000, 1_000
FREE_LINES, LINES_A_BYTE = 2_000_000, 10

_BLOCK = 1 << 16


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


# By content, not by name as in fsspec: browsers unpack a .gz file and keep its name, and other tools do the reverse.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,  # the level, then the start of a block or of the end
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # a frame, or the skippable one that pzstd puts first
}


def without_compression(path: Path) -> Path:
    """rows.jsonl for rows.jsonl.gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


@contextmanager
def compressing(file: BinaryIO, out: Path) -> Iterator[Any]:
    """A stream that writes to `file`, compressed as the name `out` says. The same rows give the same bytes."""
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


class Allowance:
    """Refuses a file that gives far more than real data of its size can. `packed` is how much of it has been read."""

    def __init__(self, name: str, packed: int = 0) -> None:
        self._name, self.packed = name, packed
        self._size = self._lines = 0

    def spend(self, size: int = 0, lines: int = 0) -> None:
        self._size += size
        self._lines += lines
        if size:
            self.require(self._size)
        if self._lines > FREE_LINES + LINES_A_BYTE * self.packed:
            raise self._refusal(f"{FREE_LINES:,} lines or rows, plus {LINES_A_BYTE}")

    def require(self, size: int) -> None:
        if size > FREE_BYTES + BYTES_A_BYTE * self.packed:
            raise self._refusal(f"{FREE_BYTES // 10**6} MB, plus {BYTES_A_BYTE:,} bytes")

    def _refusal(self, limit: str) -> GradattrError:
        return GradattrError(
            f"{self._name} unpacks to more than a file may: {limit} for each of its own bytes. "
            "If it is meant to repeat itself so much, save it as uncompressed JSON Lines."
        )


class _Counted(io.RawIOBase):
    def __init__(self, stream: Any, file: IO[bytes], allowance: Allowance) -> None:
        self._stream, self._file, self._allowance = stream, file, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer)
        self._allowance.packed = self._file.tell()
        self._allowance.spend(size)
        return size


def _decompressor(file: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    head = file.read(8)
    file.seek(0)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)


@contextmanager
def unpacked(name: str, path: Path) -> Iterator[tuple[IO[bytes], Allowance]]:
    """The stream spends its bytes from the allowance, and the caller spends the lines."""
    allowance = Allowance(name)
    try:
        with path.open("rb") as file:
            opener = _decompressor(file)
            with opener(file) if opener else file as stream:
                yield io.BufferedReader(_Counted(stream, file, allowance), _BLOCK), allowance
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise GradattrError(f"{name} cannot be read: {error}. Is the file whole and readable?") from None


@contextmanager
def seekable(name: str, path: Path) -> Iterator[str]:
    """The path of the file itself or, if it is compressed as a whole, of a temporary copy that is not."""
    with path.open("rb") as file:
        compressed = _decompressor(file)
    if not compressed:
        yield str(path)
        return
    with tempfile.NamedTemporaryFile(prefix="gradattr-") as copy:
        with unpacked(name, path) as (stream, _):
            shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name
