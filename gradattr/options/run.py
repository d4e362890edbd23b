"""The options of `gradattr run`."""

from dataclasses import dataclass
from typing import Any, Literal

from gradattr.errors import GradattrError
from gradattr.options.collect import WorkOptions
from gradattr.options.data import RowOptions, TokenOptions
from gradattr.options.declare import flag, group, option, option_of
from gradattr.options.model import ModelOptions


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Warm up, collect at each checkpoint, score and select, as one command. Run it again to resume.

    RECIPE is a YAML file, or the name of a shipped one: run/quick or run/less. Its sections train, collect, score and
    select hold the options of those verbs. The options below may stand at its top, and flags override them.

        gradattr run run/quick --model M --data pool.jsonl --target task.jsonl --out work
    """

    data: Any = option(None, "The rows to choose from, in any form that collect takes.")
    target: Any = option(None, "Rows that show the task.")
    out: str | None = option(None, "Folder for everything. Another --target reuses its warm-up and its store.")
    name: str | None = option(None, "The results go to OUT/for-NAME (default: the name of the target's file).")
    parallel: Literal["ddp", "fsdp", "zero"] | None = option_of(WorkOptions, "parallel")
    loading: ModelOptions = group(ModelOptions, "Model")
    rows: RowOptions = group(RowOptions, "Rows and columns")
    tokens: TokenOptions = group(TokenOptions, "Tokens")
    target_rows: RowOptions = group(RowOptions, "Rows and columns of --target, which inherits none", prefix="target_")
    target_tokens: TokenOptions = group(
        TokenOptions, "Tokens of --target, where they differ", prefix="target_", inherits="tokens"
    )

    def __post_init__(self) -> None:
        needed = {"model": self.loading.model or self.loading.adapter, "data": self.data}
        needed |= {"target": self.target, "out": self.out}
        if missing := [flag(key) for key, value in needed.items() if value is None]:
            raise GradattrError(f"run needs {', '.join(missing)}.")
        if self.name and ("/" in self.name or not self.name.isprintable()):
            raise GradattrError(f"--name must be a plain name for a folder, not {self.name!r}.")
