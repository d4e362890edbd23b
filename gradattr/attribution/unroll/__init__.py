"""Implements `score --unroll`, which predicts what masking a row or a token would have changed in a recorded run.

Start with `sweep.py`, which carries the targets' gradient backwards through the run's steps. In each step,
`optimizer.py` goes back through the optimizer, `trajectory.py` supplies the weights, `step_loss.py` runs the model, and
`totals.py` adds the tokens' scores to their rows. `scoring.py` is the command around the sweep.
"""
