"""Linear maps from per-example gradients to `dim` numbers. This package depends only on torch.

`Sketch` is the fast default, `Rademacher` the classical dense random projection, and `Whole` no projection. All
three take a gradient one named parameter at a time:

    buffer = projector.zeros(rows, device)
    projector.add_dense(buffer, name, gradient)      # or add_factors, add_routed or add_lookup
    vectors = projector.finish(buffer)

Contributions add up, and a slice of the buffer's rows may be passed in its place. Tensors are float32, though
factors may be in half precision. Shape suffixes: B rows, T tokens, M and N a parameter's two sides, K outputs.
"""

from projectors.rademacher import Rademacher
from projectors.sketch import Sketch
from projectors.whole import Whole

Projector = Sketch | Rademacher | Whole

__all__ = ["Projector", "Rademacher", "Sketch", "Whole"]
