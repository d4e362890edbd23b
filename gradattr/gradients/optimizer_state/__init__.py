"""Adam's moments, by parameter name, from whatever trained the model."""

from gradattr.gradients.optimizer_state.load import find_state, has_adam_state, load_moments
from gradattr.gradients.optimizer_state.moments import Moments

__all__ = ["Moments", "find_state", "has_adam_state", "load_moments"]
