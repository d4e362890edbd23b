"""Moved to header.py and compare.py."""

from gradattr.store.compare import probe_differences
from gradattr.store.header import Probe

__all__ = ["Probe", "probe_differences", "resume_probe_differences"]


def resume_probe_differences(stored: Probe | None, now: Probe | None, name: str, *, loss_fn: bool) -> list[str]:
    return probe_differences(stored, now, name, "this run", resuming=True)
