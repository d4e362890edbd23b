import os
from typing import Any

from typing_extensions import Unpack

from gradattr.auditing.findings import Audit, audit_rows
from gradattr.errors import GradattrError
from gradattr.options.declare import parse
from gradattr.options.keywords import AuditKeywords
from gradattr.options.score import AuditOptions
from gradattr.scoring.inputs import open_inputs
from gradattr.store import PathKind, kind_of
from gradattr.verbs.inputs import command


@command(AuditOptions)
def audit(store: Any, **options: Unpack[AuditKeywords]) -> Audit:
    """Find likely wrong labels, near-copies and rows that oppose their neighbours. Print the result to read them."""
    chosen = parse(AuditOptions, options)
    if isinstance(store, (str, os.PathLike)) and kind_of(store) is PathKind.DATA:
        raise GradattrError(f"{store} is data, not gradients. Collect it first, at a model that was fine-tuned on it.")
    return audit_rows(open_inputs(store, (), chosen.proj_dim, strict=False), chosen)
