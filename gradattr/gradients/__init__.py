"""Computes the gradient of every row of a batch in one forward and one backward pass through a frozen model.

Start reading at `per_example.py`, which runs one batch. A gradient passes through these files in order:

    objectives.py   the number that is differentiated (logits.py and reference.py supply its logits)
    capture.py      hooks that receive each layer's input and output gradient during the backward pass
    rules.py        turn those two tensors into a parameter's gradient, in one of the forms in pieces.py
    transforms/     optionally change the gradient, for example into Adam's update
    reducers.py     turn it into a short result, such as a projected vector

Before the first batch, `forward.py` finds out how to call the model, and `layer_map.py` chooses a method for each
parameter and has `self_check.py` compare it with autograd. Besides the layer rules and plain autograd, the methods
are `experts.py` for mixtures of experts, `copies.py` for small parameters without a rule, and `fused_llama/`, a
faster backward pass for Llama-like blocks.

`forward_mode/` is a second kind of pass, which gives a slope for every token and forms no gradient.

To add:

    a layer rule    write a function in rules.py, and return it from `rule_for`
    an objective    subclass `Objective` in objectives.py, and build it in gradattr/collection/objective.py
    a transform     subclass `Transform` in transforms/, and list it in `gradattr.config.collect.TRANSFORMS`
    a result type   subclass `Reducer` in reducers.py

A tensor's name ends in its shape: B rows, S sequences (a preference pair is one row of two sequences), T positions,
L labeled positions, V vocabulary, F hidden features, M and N a matrix's two sides, P a flattened parameter.
"""
