"""Options that say which rows are read and how they become tokens."""

from dataclasses import dataclass

from gradattr.options.declare import option


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    """Which rows and columns are read. Targets never inherit these."""

    limit: int | None = option(None, "Use only the first N rows.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """How a row becomes ids and labels. Targets inherit these."""

    max_length: int | None = option(None, "Cut rows to N tokens (default: the model's context).", minimum=2)
    max_response_length: int | None = option(None, "Keep the loss on a row's first N labelled tokens.", minimum=1)
