"""Moved to `forward_mode/`."""

from gradattr.gradients.forward_mode import NoForwardMode

__all__ = ["NoForwardMode"]
