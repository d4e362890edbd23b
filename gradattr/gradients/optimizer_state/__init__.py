"""This package reads Adam's moments, by parameter name, from whatever trained the model.

The gradient transforms that imitate Adam's step need them. `load.py` is the entry point. It finds the state and
calls the reader for its format: `native.py`, `state_dict.py` or `sharded.py`.
"""

from gradattr.gradients.optimizer_state.load import find_state, has_adam_state, load_moments
from gradattr.gradients.optimizer_state.moments import Moments

__all__ = ["Moments", "find_state", "has_adam_state", "load_moments"]
