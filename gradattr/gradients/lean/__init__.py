"""Llama-type blocks with a written-out backward pass, which does less work than autograd's."""

from gradattr.gradients.lean.stack import LeanStack
from gradattr.gradients.lean.trial import lean_stack, recording_outputs

__all__ = ["LeanStack", "lean_stack", "recording_outputs"]
