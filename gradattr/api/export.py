import os

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.config.declare import parse
from gradattr.config.keywords import ExportKeywords
from gradattr.config.score import ExportOptions
from gradattr.errors import GradattrError
from gradattr.store import (
    Store,
    as_path,
    checkpoint_count,
    checkpoint_path,
    export_dimension,
    manifest_of,
    member_of,
    open_store,
    prepare_output,
    with_dimension,
)
from gradattr.utils.console import format_count, note
from gradattr.utils.files import wrap_os_errors


@command(ExportOptions)
def export(store: str | os.PathLike[str] | Store, **options: Unpack[ExportKeywords]) -> Store:
    """Write a store as one float32 .npy file with its record, and return that file, opened."""
    chosen = parse(ExportOptions, options)
    source, out = open_store(store), as_path(chosen.out)
    dim = chosen.proj_dim or source.dims[0]
    holder = with_dimension(source, dim)
    if not (manifest := manifest_of(holder)):
        raise GradattrError(f"{source.path} is a bare array already, so there is nothing to export.")
    count = checkpoint_count(holder)
    members = {checkpoint_path(out, at, count): member_of(holder, at) for at in range(count)}
    inputs = [item.path for item in (source, *members.values())]
    for path in members:
        prepare_output(path, (count, len(holder), dim), inputs, chosen.overwrite, manifest, named=path == out)
    for path, member in members.items():
        with wrap_os_errors(path):
            export_dimension(member, manifest, dim, path)
    note(f"Wrote {format_count(len(holder), 'row')} x {dim} to {', '.join(map(str, members))}.")
    return open_store(out)
