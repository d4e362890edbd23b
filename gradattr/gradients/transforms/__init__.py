"""Transforms (`--transform`), which change each row's gradient before it is projected or scored.

To add one, write `class Mine(Transform, name="mine")` and add "mine" to `gradattr.config.collect.TRANSFORMS`. `Sign`
in `elementwise.py` is the smallest example. A new file must be imported below.
"""

from gradattr.gradients.transforms import ekfac, elementwise, kfac  # noqa: F401 (registers their classes)
from gradattr.gradients.transforms.base import FitInputs, Transform, TransformState

__all__ = ["FitInputs", "Transform", "TransformState"]
