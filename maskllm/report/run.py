"""The record of one run, stored as report.json."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from maskllm.config.decision import DEFAULT_MARGIN
from maskllm.io import record
from maskllm.io.storage import Location
from maskllm.model.origin import shareable_name
from maskllm.report.decision import Decision, by_perplexity
from maskllm.report.sharing import without_folders
from maskllm.report.verdict import ServingChoice, Verdict, verdict_on

# Version 1 has none of the fields from `choices` on. Version 2 has no decision. Both hold `replies`.
# Up to version 3 there are no estimates of speed, and paths keep their folders.
VERSION = 4
FILE_NAME = "report.json"
EXAMPLES = "examples.private.json"  # the only field that quotes the user's text is stored apart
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
    command: str  # repeats the run, but report.json leaves out the folders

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
    weights_trained: bool = False  # and not just changed by the prior or by rounding

    history: list[dict[str, Any]] = field(default_factory=list)  # learning events, as dicts
    moved: dict[str, float] = field(default_factory=dict)  # layer -> share of groups that left the prior
    dense_layers: dict[str, str] = field(default_factory=dict)  # layer -> why it was not pruned
    notes: list[str] = field(default_factory=list)

    choices: list[ServingChoice] = field(default_factory=list)  # dense, quantised, and sparse in each format
    sources: dict[str, dict[str, float]] = field(
        default_factory=dict
    )  # source of a blend -> format -> perplexity
    reply_figures: dict[str, dict[str, float]] = field(default_factory=dict)  # for `dense` and `learned`
    replies: list[dict[str, Any]] = field(default_factory=list)  # side by side, the worst first; private
    reply_tokens: int = 0  # the most in one of them

    decision: Decision | None = None
    speed_basis: str = ""  # the GPU and the load that the choices' speeds are estimated for
    run_id: str = ""  # by which `eval` finds the prompts that were learned
    folders: tuple[str, ...] = ()  # the user's, as `folders_of` gives them; never stored

    @property
    def served(self) -> ServingChoice | None:
        """The sparse model in the format that was judged."""
        return next((choice for choice in self.choices if choice.is_sparse), None)

    @property
    def verdict(self) -> Verdict | None:
        """Whether to ship. None for a report of version 1, which compared no formats."""
        if not self.served:
            return None
        outcome, reason = by_perplexity(self.served.ratio, self.served.ratio_interval, self.test_tokens)
        unjudged = Decision(metric="perplexity", outcome=outcome, margin=DEFAULT_MARGIN, reasons=[reason])
        return verdict_on(self.decision or unjudged, self.served.format, self.choices, self.speed_basis)

    @property
    def by_blocks(self) -> bool:
        return self.recipe == "blockwise"

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.seconds / 3600

    def quality(self) -> list[tuple[str, float]]:
        """(label, test perplexity) of each model that was scored, from dense to learned."""
        labels = {**LABELS, "prior": f"{LABELS['prior']} ({self.prior})"}
        if self.weights_changed:
            mask = "The same mask" if self.recipe == "fixed" else LABELS["learned"]
            labels["learned"] = f"{mask}, with {'trained' if self.weights_trained else 'changed'} weights"
        return [(label, self.perplexity[key]) for key, label in labels.items() if key in self.perplexity]

    def to_dict(self) -> dict[str, Any]:
        """The contents of report.json. JSON has no NaN or infinity, so a ruined model's figures are null."""
        public = {name: value for name, value in asdict(self).items() if name not in ("replies", "folders")}
        public = without_folders(public | {"model": shareable_name(self.model)}, self.folders)
        return {"version": VERSION, **json.loads(json.dumps(public), parse_constant=lambda _: None)}

    @classmethod
    def load(cls, folder: Path) -> "RunReport":
        """`replies` is empty where the private file was not passed on with the report."""
        with record.reading(Location(folder / FILE_NAME), VERSION, "Repeat the run.") as (stored, version):
            if version == 1:
                stored["replies"] = _version_1_replies(stored["generations"])
            elif version > 2 and (folder / EXAMPLES).exists():
                with record.reading(Location(folder / EXAMPLES), VERSION, "Delete it.") as (private, _):
                    stored["replies"] = private["replies"]
            if version < 3:
                stored["weights_trained"] = (
                    "--update-weights" in stored["command"] or stored["recipe"] == "fixed"
                )
            stored["decision"] = stored.get("decision") and Decision.from_dict(stored["decision"])
            scores = stored["perplexity"].items()
            stored["perplexity"] = {key: math.inf if value is None else float(value) for key, value in scores}
            for choice in (choices := stored.get("choices", ())):
                choice.pop("packed_share", None)  # version 3 scaled a benchmark's speed by it
            stored["choices"] = [ServingChoice(**choice) for choice in choices]
            return cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})


def _version_1_replies(generations: dict[str, dict[str, str]]) -> list[dict[str, Any]]:
    """It has sample text, which was not checked for faults."""
    dense, unchecked = generations.get("dense", {}), {"faults": list[str](), "dense_faults": list[str]()}
    return [
        {"prompt": prompt, "reply": reply, "dense_reply": dense.get(prompt, ""), **unchecked}
        for prompt, reply in generations.get("learned", {}).items()
    ]
