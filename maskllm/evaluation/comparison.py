"""The one comparison of a sparse model with the dense one and its rivals, for `eval` and for a run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from maskllm.evaluation.candidates import Candidate
from maskllm.evaluation.figures import Figures, text_figures, window_means
from maskllm.evaluation.passages import Task
from maskllm.evaluation.replies import add_reply_figures, side_by_side
from maskllm.evaluation.score import WindowSums
from maskllm.inference.prompts import Prompt
from maskllm.inference.replies import Reply


@dataclass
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


@dataclass
class Comparison:
    """Fills in rows. The dense one comes first, since the others' figures are measured from it."""

    prompts: Sequence[Prompt]
    dense: ModelRow | None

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
        add_reply_figures(row.figures, self.prompts, replies, self.dense.replies if self.dense else ())

    def side_by_side(self, row: ModelRow) -> list[dict[str, Any]]:
        return side_by_side(self.prompts, row.replies, self.dense.replies if self.dense else ())
