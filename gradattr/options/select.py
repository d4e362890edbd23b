"""Options of `gradattr select`."""

import re
from dataclasses import dataclass
from typing import Any

from gradattr.errors import GradattrError
from gradattr.options.declare import option
from gradattr.options.score import TABLE_SUFFIXES


@dataclass(frozen=True, kw_only=True)
class SelectOptions:
    """Write the best rows of the data, every column intact, with their scores beside them.

    SCORES is the .npy file that `gradattr score --out` wrote. Give one of --fraction, --count, --tokens and --ranks.
    """

    data: Any = option(None, "The data that was collected (default: where it was then). Checked by content.")
    out: str | None = option(None, "The .jsonl, .json, .csv or .parquet file to write. Without it, only the report.")
    fraction: float | None = option(None, "Take this share of the rows, rounded down.", minimum=0, maximum=1)
    count: int | None = option(None, "Take N rows.", minimum=1)
    tokens: int | None = option(None, "Take rows until the next would pass N tokens in all.", minimum=1)
    ranks: str | None = option(None, "Take a range of ranks, counted from 1, such as 101-200.")
    bottom: bool = option(False, "Start from the lowest score.")
    random: bool = option(False, "Ignore the scores and draw at random, as a baseline.")
    seed: int | None = option(None, "Seed of --random (default: 0).", minimum=0)
    dedupe: float | None = option(
        None,
        "Pass over a row whose text is at least this similar to one already taken; try 0.8.",
        minimum=0.5,
        maximum=1,
    )
    quota: bool = option(False, "Let the targets take turns to pick. Needs scores saved without --aggregate.")
    group_by: str | None = option(None, "With --quota, groups of targets take turns: those alike in this column.")
    target_data: Any = option(None, "For --group-by, where each TARGET's data is now, if it has moved.")
    mix_by: str | None = option(None, "Report the mix of this column (default: source, dataset or category).")
    overwrite: bool = option(False, "Let --out replace a file that holds something else.")

    def __post_init__(self) -> None:
        if sum(amount is not None for amount in (self.fraction, self.count, self.tokens, self.ranks)) != 1:
            raise GradattrError("Say how much to select with exactly one of --fraction, --count, --tokens and --ranks.")
        if self.fraction == 0:
            raise GradattrError("--fraction must be above 0.")
        if self.ranks:
            self.rank_range()
        if self.random and (self.bottom or self.quota):
            raise GradattrError("--random ignores the scores, so it goes with neither --bottom nor --quota.")
        if self.seed is not None and not self.random:
            raise GradattrError("--seed is used only by --random.")
        if self.group_by and not self.quota:
            raise GradattrError("--group-by names the groups of --quota, which is not given.")
        if self.target_data is not None and not self.group_by:
            raise GradattrError("--target-data is read only for --group-by. Drop it, or name a column.")
        if self.out and not self.out.lower().endswith(TABLE_SUFFIXES):
            raise GradattrError(f"--out must end in one of {', '.join(TABLE_SUFFIXES)}, and {self.out} does not.")

    def rank_range(self) -> tuple[int, int]:
        match = re.fullmatch(r"([0-9]{1,12})-([0-9]{1,12})", self.ranks or "")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise GradattrError(f"--ranks must be FIRST-LAST, counted from 1, such as 101-200, not {self.ranks!r:.40}.")
        return int(match[1]), int(match[2])
