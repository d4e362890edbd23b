import os
from typing import Any

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.attribution.inputs import open_inputs
from gradattr.config.declare import parse
from gradattr.config.keywords import AuditKeywords
from gradattr.config.score import AuditOptions
from gradattr.errors import GradattrError
from gradattr.store import PathKind, kind_of
from gradattr.workflows.audit.findings import Audit, audit_rows


@command(AuditOptions)
def audit(store: Any, **options: Unpack[AuditKeywords]) -> Audit:
    """Find likely wrong labels, near-copies and rows that oppose their neighbours. Print the result to read them."""
    chosen = parse(AuditOptions, options)
    if isinstance(store, (str, os.PathLike)) and kind_of(store) is PathKind.DATA:
        raise GradattrError(f"{store} is data, not gradients. Collect it first, at a model that was fine-tuned on it.")
    return audit_rows(open_inputs(store, (), chosen.proj_dim, strict=False), chosen)
