"""Writes a store as plain float32 .npy files, for `gradattr export`."""

from gradattr.config.score import ExportOptions
from gradattr.errors import GradattrError
from gradattr.store.array_record import checkpoint_path
from gradattr.store.export import export_dimension, prepare_output
from gradattr.store.paths import as_path
from gradattr.store.reader import Store, checkpoint_count, manifest_of, open_store, store_to_export, with_dimension
from gradattr.utils.console import format_count, note
from gradattr.utils.files import wrap_os_errors


def export_as_arrays(source: Store, options: ExportOptions) -> Store:
    """Write one dimension of the store, with one file for each checkpoint, and return the result, opened."""
    out = as_path(options.out)
    dim = options.proj_dim or source.dims[0]
    store = with_dimension(source, dim)
    manifest = manifest_of(store)
    if not manifest:
        raise GradattrError(f"{source.path} is a bare array already, so there is nothing to export.")
    count = checkpoint_count(store)
    checkpoints_by_output = {
        checkpoint_path(out, index, count): store_to_export(store, index) for index in range(count)
    }
    inputs = [item.path for item in (source, *checkpoints_by_output.values())]
    # Every output is checked before the first one is written.
    for path in checkpoints_by_output:
        prepare_output(path, (count, len(store), dim), inputs, options.overwrite, manifest, named_by_user=path == out)
    for path, checkpoint in checkpoints_by_output.items():
        with wrap_os_errors(path):
            export_dimension(checkpoint, manifest, dim, path)
    note(f"Wrote {format_count(len(store), 'row')} x {dim} to {', '.join(map(str, checkpoints_by_output))}.")
    return open_store(out)
