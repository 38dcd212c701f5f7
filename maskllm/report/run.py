"""The record of one run, stored as report.json."""

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from maskllm import files
from maskllm.errors import UserError

VERSION = 1
FILE_NAME = "report.json"
LABELS = {
    "dense": "Dense",
    "prior": "Prior mask",
    "sparsegpt_update": "SparseGPT with its weight update",
    "learned": "Learned mask",
}


@dataclass(frozen=True, kw_only=True)
class RunReport:
    model: str
    data: list[str]
    pattern: str
    prior: str  # a one-shot method, or the path of a mask
    recipe: str
    command: str  # repeats the run

    perplexity: dict[str, float]  # on the test split, by the keys of LABELS
    test_tokens: int
    seq_len: int

    steps: int
    best_step: int  # whose mask was kept; 0 is the prior
    tokens: int  # trained on
    seconds: float  # of learning
    workers: int
    gpus: int
    device: str

    parameters: int
    pruned_weights: int  # all the weights of the pruned layers, kept or not
    model_bytes: int
    weights_changed: bool = False

    history: list[dict[str, Any]] = field(default_factory=list)  # learning events, as dicts
    moved: dict[str, float] = field(default_factory=dict)  # layer -> share of groups that left the prior
    dense_layers: dict[str, str] = field(default_factory=dict)  # layer -> why it was not pruned
    generations: dict[str, dict[str, str]] = field(default_factory=dict)  # key of LABELS -> prompt -> text
    notes: list[str] = field(default_factory=list)

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.seconds / 3600

    def quality(self) -> list[tuple[str, float]]:
        """(label, test perplexity) of each model that was scored, from dense to learned."""
        labels = {**LABELS, "prior": f"{LABELS['prior']} ({self.prior})"}
        if self.weights_changed:
            mask = "The same mask" if self.recipe == "fixed" else LABELS["learned"]
            labels["learned"] = f"{mask}, with trained weights"
        return [(label, self.perplexity[key]) for key, label in labels.items() if key in self.perplexity]

    def save(self, folder: Path) -> None:
        """Write report.html, then report.json, so that a folder with the second has both."""
        from maskllm.report.page import render_page

        with files.atomic_file(folder / "report.html") as temporary:
            temporary.write_text(render_page(self), encoding="utf-8", errors="replace")
        files.write_json(folder / FILE_NAME, {"version": VERSION, **_with_nulls(asdict(self))})

    @classmethod
    def load(cls, folder: Path) -> "RunReport":
        path = folder / FILE_NAME
        stored = files.read_json(path)
        files.check_version(str(path), stored.get("version"), VERSION)
        try:
            scores = stored["perplexity"].items()
            stored["perplexity"] = {key: math.inf if value is None else float(value) for key, value in scores}
            return cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a whole run report ({error}). Repeat the run.") from error


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN or infinity, and a ruined model's figures must not cost a run its report."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
