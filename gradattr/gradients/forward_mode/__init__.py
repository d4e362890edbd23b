"""The forward-mode pass: the slope of every labeled token's loss along some directions in weight space ("tangents").

Token scores, `explain` and unrolling all use it. Start reading at `slopes.py`.

    slopes.py              runs one batch, for the cross-entropy, with an optional Gauss-Newton product
    shares.py              uses that pass to split any objective over its tokens
    dual_weights.py        attaches the tangents to the model's weights
    tangent_rules.py       supplies the derivatives that torch lacks, or computes slowly
    chunked_attention.py   does that for attention, in bounded memory
"""

from gradattr.gradients.forward_mode.dual_weights import NoForwardMode
from gradattr.gradients.forward_mode.shares import objective_slopes
from gradattr.gradients.forward_mode.slopes import TokenSlopes, token_slopes

__all__ = ["NoForwardMode", "TokenSlopes", "objective_slopes", "token_slopes"]
