"""Batches of row numbers in, vectors out."""

import gc
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradattr.collection.subject import Subject
from gradattr.collection.team import Team
from gradattr.console import alarm, counted, note
from gradattr.data import IGNORED, Batch, Examples, collate, plan_batches
from gradattr.data.batching import BATCH_TOKENS, Stop
from gradattr.errors import GradattrError
from gradattr.gradients.attention import finding_fragile
from gradattr.gradients.hidden import HiddenStates
from gradattr.gradients.lean import lean_stack, recording_outputs
from gradattr.gradients.per_example import PerExample
from gradattr.gradients.survey import Survey, survey
from gradattr.gradients.transforms import Transform
from gradattr.gradients.trial import find_forward
from gradattr.models.transfers import Download
from gradattr.options.collect import CollectOptions
from projectors import Projector, Rademacher, Sketch, Whole

_BUFFER_NUMBERS = 1 << 27
# A CPU runs two batches of lean blocks at once, so larger ones cost more in memory than they gain in time.
_LEAN_BATCH_TOKENS = BATCH_TOKENS | {"cpu": 400}


Group = list[np.ndarray]  # batches of row numbers that are projected together


class Computed(NamedTuple):
    rows: np.ndarray
    vectors: dict[int, np.ndarray]
    losses: np.ndarray


@dataclass
class Engine:
    source: PerExample | HiddenStates
    projectors: Sequence[Projector]
    device: torch.device
    batch_tokens: int
    batch_rows: int
    stop: Stop
    in_step: bool  # whether the model is sharded

    def with_transform(self, transform: Transform | None) -> "Engine":
        if isinstance(self.source, HiddenStates):
            return self
        return replace(self, source=replace(self.source, transform=transform))

    def plan(self, examples: Examples, rows: np.ndarray) -> list[Group]:
        """A group has several batches only where rows share the blocks of a dense projection."""
        groups: list[Group] = []
        room = 0
        for batch in plan_batches(examples, rows, token_budget=self.batch_tokens, max_rows=self.batch_rows):
            if len(batch) > room:
                groups.append([])
                room = max(len(batch), self.projectors[0].rows_to_share // len(self.projectors))
            groups[-1].append(batch)
            room -= len(batch)
        return groups

    def compute(self, examples: Examples, group: Group) -> Computed:
        return self.launch(examples, group)()

    def launch(self, examples: Examples, group: Group) -> Callable[[], Computed]:
        """On a GPU, this returns while the work goes on. Any thread may call the result to wait for it."""
        rows = np.concatenate(group)
        buffers = [projector.zeros(len(rows), self.device) for projector in self.projectors]
        losses: list[Tensor] = []
        done = 0
        for batch in group:
            losses += self._fill(examples, batch, [buffer[done : done + len(batch)] for buffer in buffers])
            done += len(batch)
        with torch.autocast(self.device.type, enabled=False):
            download = Download(
                [torch.cat(losses), *(p.finish(b) for p, b in zip(self.projectors, buffers, strict=True))]
            )

        def result() -> Computed:
            losses_B, *vectors = download.arrays()
            return Computed(rows, {p.dim: own for p, own in zip(self.projectors, vectors, strict=True)}, losses_B)

        return result

    def forget(self) -> None:
        """Drop what one batch leaves for the next, before the model or its hooks can change."""
        if isinstance(self.source, PerExample) and self.source.lean:
            self.source.lean.forget()

    def idle(self) -> None:
        """Run two tokens and discard the result, so that ranks which still have rows can gather weights."""
        batch = Batch(np.zeros(1, int), np.zeros((1, 2), int), np.array([[0, IGNORED]]), np.array([2]), np.ones(1))
        self.source.add(batch, [projector.zeros(1, self.device) for projector in self.projectors])

    @staticmethod
    def padded_tokens(examples: Examples, rows: np.ndarray) -> int:
        return int(examples.lengths[rows].max()) * len(rows) * (1 + int(examples.is_pair[rows[0]]))

    def _fill(self, examples: Examples, rows: np.ndarray, buffers: list[Tensor]) -> Iterator[Tensor]:
        """The rows' losses. A batch that does not fit in memory is halved, and so are those after it."""
        tokens = self.padded_tokens(examples, rows)
        if len(rows) == 1 or tokens <= self.batch_tokens:
            batch = collate(examples, rows, self.stop)
            try:
                yield self.source.add(batch, buffers)
                return
            except (RuntimeError, MemoryError) as error:
                if not _out_of_memory(error):
                    raise
            if len(rows) == 1:
                raise GradattrError(
                    f"Out of memory on row {rows[0]} alone, which has {tokens:,} tokens. Try "
                    "--activation-checkpointing, --dtype bfloat16 or a lower --max-length."
                )
            if self.in_step:
                raise GradattrError(
                    f"Out of memory on a batch of {tokens:,} tokens, which sharded ranks cannot retry. "
                    f"Rerun with --batch-tokens {tokens // 2} to resume."
                )
            self.batch_tokens = tokens // 2
            alarm(f"Out of memory: going on with --batch-tokens {self.batch_tokens}.")
            self.forget()
            gc.collect()
            torch.cuda.empty_cache()
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            yield from self._fill(examples, rows[half], [buffer[half].zero_() for buffer in buffers])


def build_engine(subject: Subject, options: CollectOptions, team: Team) -> Engine:
    gradient, work = options.gradient, options.work
    asked = "loss_fn may use it in any way" if options.loss_fn else "--plain-autograd was given"
    plain = options.loss_fn is not None or work.plain_autograd or gradient.features != "gradient"
    device, selection = subject.device, subject.selection
    if device.type not in BATCH_TOKENS:
        raise GradattrError(f"The model is on {device}, and gradattr runs on cpu and cuda. Move it to one of those.")
    with finding_fragile(subject.model) as fragile, recording_outputs(subject.model) as outputs:
        forward = find_forward(subject.model, device, team.in_step, team.most)
    if fragile and gradient.features == "gradient":
        seen = f"Attention's logits are very large in {counted(len(fragile), 'layer')}"
        if options.loading.attention == "sdpa":
            note(f"{seen}, so the fused kernel's gradients may be far off. Leave out --attention sdpa to avoid it.")
        else:
            note(f"{seen}, where the fused kernel's gradients would be off. Long rows need more memory without it.")
            forward = replace(forward, fragile=tuple(fragile))
    if plain:
        found = Survey(forward, [], frozenset(), dict.fromkeys(selection.shapes, asked))
    else:
        found = survey(forward, selection)
    if found.unruled and team.in_step:
        raise GradattrError(
            f"{_needs_autograd(found.unruled)} Sharded ranks would average it over different rows. "
            "Use --parallel ddp, or leave these parameters out with --params."
        )
    interacting = _rows_interact(subject, device)
    source: PerExample | HiddenStates
    lean = None
    if gradient.features == "gradient":
        projectors = _projectors(subject, options)
        float16 = subject.dtype == "float16" or forward.dtype == torch.float16
        lean = lean_stack(found, selection, outputs, prefixes=not interacting)
        source = PerExample(found, selection, projectors, None, float16, options.loss_fn, lean=lean)
    else:
        source = HiddenStates(forward, mean=gradient.features == "hidden-mean")
        projectors = [Whole({"hidden": source.states(torch.zeros(1, 1, dtype=torch.long)).shape[-1:]})]

    most_rows = max(1, _BUFFER_NUMBERS // sum(projector.buffer_width for projector in projectors))
    stop: Stop = "end" if options.loss_fn else "prediction" if gradient.features == "gradient" else "label"
    if found.unruled:
        most_rows = 1
        note(f"{_needs_autograd(found.unruled)} So rows are run one at a time: exact, but slower.")
    if interacting:
        most_rows, stop = 1, "end"
        note(f"Rows are run whole and one at a time, since {interacting} would make each depend on its batch.")
    if forward.backbone is None or not forward.masks_logits:
        note("This model cannot give its logits in parts, so long rows need more memory than usual.")
    return Engine(
        source,
        projectors,
        device,
        batch_tokens=work.batch_tokens or (_LEAN_BATCH_TOKENS if lean else BATCH_TOKENS)[device.type],
        batch_rows=min(most_rows, work.batch_size or most_rows),
        stop=stop,
        in_step=team.in_step,
    )


def _projectors(subject: Subject, options: CollectOptions) -> list[Projector]:
    gradient = options.gradient
    if gradient.projector == "none":
        return [Whole(subject.selection.shapes)]
    if gradient.projector == "rademacher":
        return [
            Rademacher(subject.selection.shapes, dim, gradient.seed, options.work.block_size)
            for dim in gradient.proj_dim
        ]
    return [Sketch(subject.selection.shapes, dim, gradient.seed) for dim in gradient.proj_dim]


def _needs_autograd(unruled: dict[str, str]) -> str:
    kinds = {re.sub(r"\.\d+\.", ".N.", name): reason for name, reason in unruled.items()}
    examples = "; ".join(f"{name} ({reason})" for name, reason in list(kinds.items())[:3])
    more = f"; and {len(kinds) - 3} more kinds" if len(kinds) > 3 else ""
    return f"Plain autograd is needed for {counted(len(unruled), 'parameter')}: {examples}{more}."


def _rows_interact(subject: Subject, device: torch.device) -> str | None:
    variant = subject.checkpoint.variant
    if variant.get("rope_type") in ("dynamic", "longrope"):
        return f"{variant['rope_type']} RoPE scaling"
    if variant.get("quantize") == "int8" and device.type == "cuda":
        return "int8's choice of outlier columns"
    return None


def _out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)
