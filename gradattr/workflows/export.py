"""Moved to store/export.py."""

from gradattr.config.score import ExportOptions
from gradattr.store.export import export_store
from gradattr.store.paths import as_path
from gradattr.store.reader import Store


def export_as_arrays(source: Store, options: ExportOptions) -> Store:
    return export_store(source, as_path(options.out), options.proj_dim, options.overwrite)
