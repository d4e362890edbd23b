"""Implements `--follow`, which computes each row's gradient at the weights where a training run used that row.

`followed_model.py` chooses the run's final model, `row_weights.py` works out how much each row counted at each
snapshot of the weights, and `snapshots.py` adds up the gradients. `saved_settings.py` is for runs without a record.
"""
