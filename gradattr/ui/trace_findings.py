"""What `trace` found, as plain data. The terminal summary, the HTML report and the notebook display all show this."""

from dataclasses import dataclass

CERTAIN = 0.9  # the share of resamples that must agree about a row


@dataclass(frozen=True)
class ExampleReply:
    prompt: str
    reply: str
    flagged: bool
    spans: tuple[tuple[int, int], ...] = ()  # the character ranges of `reply` that show the behaviour, if known


@dataclass(frozen=True)
class RecurringPhrase:
    text: str
    share: float  # of the effect, from 0 to 1
    rows: tuple[int, ...]


@dataclass(frozen=True)
class LeadingRow:
    """A training row with a high score."""

    row: int
    score: float
    blamed: bool  # whether the fix changes this row. The others are listed for comparison
    agreement: float | None  # the share of resamples of the prompts that also blame it, if they were resampled
    group: str | None  # its value in the column `Findings.source_column`
    text: str  # the text that was trained on
    # Its text as (piece, score). Text without a loss, such as the prompt, has no score. Empty past the first few rows.
    tokens: tuple[tuple[str, float | None], ...] = ()

    @property
    def borderline(self) -> bool:
        """Whether other prompts might have put this row on the other side of the cut."""
        return self.agreement is not None and 1 - CERTAIN < self.agreement < CERTAIN


@dataclass(frozen=True)
class SourceShare:
    name: str
    share: float  # of the effect, from 0 to 1
    blamed_rows: int
    rows: int


@dataclass(frozen=True)
class Step:
    """A sentence that says what to do next, and the command that does it, if there is one."""

    text: str
    command: str | None = None


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The story of one trace. All of its strings are plain text, and may hold anything that users wrote."""

    title: str  # "Which training rows teach replies that match /idiot/?"
    behaviour: str  # "The model matches /idiot/ in 22% of its replies (0% before fine-tuning)."
    replies: tuple[ExampleReply, ...]  # a few flagged replies, and then a few unflagged ones
    cause: str  # '", you idiot," in 16 rows, with 90% of the effect. 13 of them have vendor = b.'
    notes: tuple[str, ...] = ()  # caveats, and which rows are borderline
    method: str = ""  # how the rows were scored, and what a score means
    phrases: tuple[RecurringPhrase, ...] = ()
    rows: tuple[LeadingRow, ...] = ()  # highest score first
    source_column: str | None = None
    sources: tuple[SourceShare, ...] = ()  # largest share first
    steps: tuple[Step, ...] = ()  # the fix and its check, and then the alternative
