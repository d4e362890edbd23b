"""Transforms of a row's gradient, applied before it is reduced. Each is a class, and a line in `options.collect`."""

from gradattr.gradients.transforms import ekfac, elementwise, kfac  # noqa: F401 (their classes must exist)
from gradattr.gradients.transforms.base import FitInputs, Transform, TransformState

__all__ = ["FitInputs", "Transform", "TransformState"]
