"""Flags that say why a row's gradient is partial or missing. Stores save these values, so they must not change."""

from enum import IntFlag


class RowFlag(IntFlag):
    TRUNCATED = 1  # --max-length cut the row; its gradient is that of what remains
    NO_LABELS = 2  # no token carries a loss
    BAD_INPUT = 4  # the row could not be read, and was kept on request
    NON_FINITE = 8  # the gradient held inf or NaN
    NOT_TRAINED = 16  # no step of the recorded training run used the row


# Rows with any of these are stored as zeros and are never ranked or selected.
EMPTY = RowFlag.NO_LABELS | RowFlag.BAD_INPUT | RowFlag.NON_FINITE | RowFlag.NOT_TRAINED
