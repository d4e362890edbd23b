"""Where projected gradients are kept. docs/store.md describes the format. Nothing here imports torch."""

from gradattr.store.compare import require_comparable
from gradattr.store.facts import RowFacts
from gradattr.store.header import Checkpoint, Header, Projection
from gradattr.store.plan import bytes_needed
from gradattr.store.reader import Store, open_store, read_header
from gradattr.store.writer import Writer, open_writer

__all__ = [
    "Checkpoint",
    "Header",
    "Projection",
    "RowFacts",
    "Store",
    "Writer",
    "bytes_needed",
    "open_store",
    "open_writer",
    "read_header",
    "require_comparable",
]
