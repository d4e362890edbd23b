"""The `gradattr audit` command."""

import os
from typing import Any

from typing_extensions import Unpack

from gradattr.attribution.from_stores.open_stores import open_stores
from gradattr.config.declare import parse
from gradattr.config.keywords import AuditKeywords
from gradattr.config.score import AuditOptions
from gradattr.errors import GradattrError
from gradattr.store.paths import PathKind, kind_of
from gradattr.workflows.audit.findings import Audit, audit_rows
from gradattr.workflows.command_wrapper import command


@command(AuditOptions)
def audit(store: Any, **options: Unpack[AuditKeywords]) -> Audit:
    """Find likely wrong labels, near-duplicates, and rows whose gradients oppose those of their neighbours.

    Args:
        store: A store of training rows, or its path. It works best with a model that was fine-tuned on those rows.
        out: A file to write the findings to. A .html file is a report that says why each row is listed.

    Returns:
        The findings. Print them to read the top rows of each kind.

    Example:
        print(gradattr.audit("train.npy", out="findings.csv"))
    """
    parsed = parse(AuditOptions, options)
    if isinstance(store, (str, os.PathLike)) and kind_of(store) is PathKind.DATA:
        raise GradattrError(f"{store} is data, not gradients. Collect it first, at a model that was fine-tuned on it.")
    return audit_rows(open_stores(store, (), parsed.proj_dim, parsed.checkpoint_weights), parsed)
