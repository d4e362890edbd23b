"""Options of `gradattr info`."""

from dataclasses import dataclass

from gradattr.options.declare import option


@dataclass(frozen=True, kw_only=True)
class InfoOptions:
    """Say how a store was made and what it holds, or what it still lacks."""

    verify: bool = option(False, "Read every row, and fail unless the store is complete and fits its checksums.")
