"""Unused, and removed once nothing imports it."""

from collections import namedtuple

Destination = namedtuple("Destination", "out header examples transform attachments checkpoint overwrite")


def keep_only_current_rows(*_: object) -> None:
    pass
