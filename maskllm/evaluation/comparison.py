"""The one comparison of a sparse model with the dense one and its rivals, for `eval` and for a run."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from operator import gt
from statistics import fmean
from typing import Any

from maskllm.config.decision import DEFAULT_MARGIN, DecisionOptions
from maskllm.evaluation.candidates import Candidate
from maskllm.evaluation.deciding import decide, to_label
from maskllm.evaluation.figures import Figures, text_figures, window_means
from maskllm.evaluation.grading import Grader
from maskllm.evaluation.pairs import Pair, scored
from maskllm.evaluation.passages import Task
from maskllm.evaluation.replies import add_reply_figures, side_by_side
from maskllm.evaluation.score import WindowSums
from maskllm.inference.replies import Prompt, Reply
from maskllm.report.decision import UNDECIDED, Decision, by_perplexity


@dataclass(eq=False)
class ModelRow:
    """What was found for one candidate."""

    candidate: Candidate
    method: str = ""  # of the rounding that was simulated
    dtype: str = ""
    figures: Figures = field(default_factory=Figures)
    sources: dict[str, Figures] = field(default_factory=dict)  # of a blend
    harness: Figures = field(default_factory=Figures)
    windows: Sequence[WindowSums] = ()
    replies: Sequence[Reply] = ()
    engine: str = ""  # that gave them
    examples: list[dict[str, Any]] = field(default_factory=list)  # beside the dense ones, the worst first


class Comparison:
    """Fills in rows, and decides. The dense row comes first, since the others are measured from it."""

    def __init__(self, options: DecisionOptions, dense: ModelRow | None) -> None:
        self.options, self.dense, self.grader = options, dense, Grader(options)
        self.prompts: Sequence[Prompt] = ()
        self.conversations: Sequence[Hashable] = ()  # of each prompt
        self.pairs: list[Pair] = []  # that were decided on
        self._decided: ModelRow | None = None

    def add_text(
        self, row: ModelRow, task: Task, model: Any, tokenizer: Any = None, reference: Any = None
    ) -> None:
        """A `reference` model in memory adds KL divergence and agreement."""
        score = task.score(model, reference)
        dense = self.dense.windows if self.dense and len(self.dense.windows) == score.windows else ()
        figures, row.windows = text_figures(task, score, tokenizer, dense), score.by_window
        row.figures.values |= figures.values
        row.figures.intervals |= figures.intervals
        places = defaultdict(list)
        for place, window in enumerate(row.windows):
            if task.samples is not None and window.tokens:
                places[task.samples.source(place)].append(place)
        for source, own in places.items() if len(places) > 1 else ():
            ours, theirs = ([windows[n] for n in own if windows] for windows in (row.windows, dense))
            row.sources[source] = window_means(ours, theirs, reference is not None)

    def add_replies(self, row: ModelRow, replies: Sequence[Reply]) -> None:
        row.replies = replies
        add_reply_figures(row.figures, self.grader, self.prompts, replies, self._dense_replies)

    def wants_noise_floor(self) -> bool:
        """Whether agreeing with the dense model will decide, for then it helps to know how far FP8 agrees."""
        if self.options.judge or not self._dense_replies:
            return False
        short = self.grader.comparable(self.prompts, self._dense_replies)
        return 2 * sum(map(gt, short, self.grader.labelled(self.prompts))) > len(self.prompts)

    def decide(
        self, sparse: ModelRow, fp8: ModelRow | None, on_text: bool, doubts: Sequence[str] = ()
    ) -> Decision:
        """Perplexity counts only `on_text` of the user's, and never on the dense model's greedy replies."""
        cases = zip(self.prompts, self.conversations, self._dense_replies, sparse.replies, strict=False)
        self.pairs, self._decided = scored([Pair(*each) for each in cases], self.grader, self.options), sparse
        values, fallback = sparse.figures.values, None
        if on_text and "perplexity_ratio" in values:
            interval = sparse.figures.intervals.get("perplexity_ratio", ())
            fallback = by_perplexity(values["perplexity_ratio"], interval, int(values["tokens"]))
        decision = decide(self.pairs, self.options.margin or DEFAULT_MARGIN, fallback, doubts)
        if decision.metric != "same_answer" or not fp8 or not fp8.replies:
            return decision
        judged = [(x.dense, reply) for x, reply in zip(self.pairs, fp8.replies, strict=True) if x.metric]
        floor = 100 * fmean(self.grader.same(reply, dense) for dense, reply in judged)
        noise = (
            f"The noise floor: dense FP8 gives the dense model's answer to {floor:.1f} % of these prompts."
        )
        return replace(decision, noise_floor=floor, reasons=[*decision.reasons, noise])

    def to_label(self, decision: Decision) -> list[Prompt]:
        return to_label(self.pairs) if decision.outcome == UNDECIDED else []

    def side_by_side(self, row: ModelRow) -> list[dict[str, Any]]:
        if row is self._decided:
            return side_by_side(self.pairs)
        cases = zip(self.prompts, self._dense_replies or row.replies, row.replies, strict=True)
        pairs = [Pair(prompt, 0, dense, reply) for prompt, dense, reply in cases]
        return side_by_side(scored(pairs, self.grader, DecisionOptions()), bool(self._dense_replies))

    @property
    def _dense_replies(self) -> Sequence[Reply]:
        return self.dense.replies if self.dense else ()
