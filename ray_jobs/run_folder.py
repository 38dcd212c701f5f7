"""A run's folder: what it holds, how far the run has come, and whether a command may go on with it."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from maskllm import files
from maskllm.config import Config
from maskllm.config.data import TextOptions
from maskllm.config.schema import options_of
from maskllm.errors import UserError
from maskllm.learning import Prior
from maskllm.learning.recipes import FORMER_DEFAULTS
from maskllm.masks import load_mask
from maskllm.storage import Location
from ray_jobs import lease

VERSION = 1
STATE = "run.json"
# Settings of these names are fingerprints, which would tell a reader nothing.
FINGERPRINTS = {"model": "the model", "data": "the data", "prior_mask": "the prior mask"}
_OF_TOKENS = ("model", *options_of(TextOptions))


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What the learned mask is compared with. The keys are those of `RunReport.perplexity`."""

    perplexity: dict[str, float]
    generations: dict[str, dict[str, str]]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Training:
    """How the learning went."""

    history: list[dict[str, Any]]
    best_step: int
    tokens: int
    seconds: float
    workers: int
    gpus: int
    device: str
    weights_changed: bool
    notes: list[str]


@dataclass(kw_only=True)
class State:
    """Stored as run.json. A stage that is finished has its entry."""

    settings: dict[str, Any]  # all that decides the result
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    baseline: Baseline | None = None
    training: Training | None = None


class RunFolder:
    def __init__(self, out: str) -> None:
        self.root = Location(out)
        self.tokens = self.root / "tokens"
        self.prior = self.root / "prior.safetensors"
        self.prior_weights = self.root / "prior-weights.safetensors"  # if they are not the model's
        self.checkpoints = self.root / "checkpoints"
        self.mask = self.root / "mask.safetensors"
        self.weights = self.root / "weights.safetensors"  # trained ones, until the model holds them
        self.model = self.root / "model"
        self.report = self.root / "report.json"

    def require_ours(self) -> None:
        self.root.require_output(lease.FILE_NAME if (self.root / lease.FILE_NAME).exists() else STATE)

    def is_finished(self) -> bool:
        return all(part.exists() for part in (self.report, self.mask, self.model / "config.json"))

    def save_prior(self, prior: Prior) -> None:
        self.prior_weights.delete()
        save_weights(prior.weights, self.prior_weights)
        with self.prior.writing_file() as path:
            prior.mask.save(path)

    def load_prior(self) -> Prior:
        mask = load_mask(str(self.prior))
        return Prior(mask, load_file(self.prior_weights.fetch()) if mask.weights_changed else {})

    def holds_result(self, training: Training) -> bool:
        """Whether all that the export needs of the learning is here."""
        return self.mask.exists() and (self.weights.exists() or not training.weights_changed)

    def as_begun(self, given: Config) -> Config:
        """The shipped configs named the former defaults, and a run that began from one must go on."""
        stored = self.load()
        if given.recipe != "auto" or given.mask or not stored or not self._has_learned(stored):
            return given
        if (recipe := stored.settings.get("recipe")) not in FORMER_DEFAULTS:
            return given
        rate = given.learning_rate or stored.settings.get("learning_rate")  # the demo set one
        return replace(given, recipe=recipe, learning_rate=rate)

    def state_for(self, settings: dict[str, Any]) -> State:
        """The stored state if it is of these settings, and a new one if nothing learned would be lost."""
        stored = self.load()
        changes = _changes(stored.settings, settings) if stored else []
        if stored and not changes:
            return stored
        if stored and self._has_learned(stored):
            raise UserError(
                f"{self.root} holds a run with other settings. What changed: {'; '.join(changes)}. To go on "
                "with that run, give the settings in its config.yaml. For a new run, choose another --out."
            )
        return State(settings=settings)

    def begin(self, state: State) -> None:
        """Store the state that `state_for` gave, and remove the tokens of a start with other text."""
        earlier = self.load()
        if earlier and any(earlier.settings.get(name) != state.settings.get(name) for name in _OF_TOKENS):
            self.tokens.delete()
        self.save(state)

    def load(self) -> State | None:
        file = self.root / STATE
        if not file.exists():
            return None
        try:
            stored = json.loads(file.read_bytes())
            files.check_version(str(file), stored.pop("version", None), VERSION)
            baseline, training = stored.pop("baseline"), stored.pop("training")
            return State(
                baseline=baseline and Baseline(**baseline),
                training=training and Training(**training),
                **stored,
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{file} is damaged, or is not maskllm's ({error}). Restore it, or choose another --out."
            ) from error

    def save(self, state: State) -> None:
        (self.root / STATE).write_bytes(json.dumps({"version": VERSION, **asdict(state)}, indent=1).encode())

    def remove_leftovers(self) -> None:
        """Remove what a killed run was writing. Only the folder's one writer may call this."""
        for child in self.root.children():
            if files.is_partial(child.name) and lease.FILE_NAME not in child.name:
                child.delete()

    def _has_learned(self, stored: State) -> bool:
        return bool(stored.training or self.checkpoints.size())


def save_weights(weights: Mapping[str, Tensor], file: Location) -> None:
    if weights:
        with file.writing_file() as path:
            save_file({name: weight.cpu().contiguous() for name, weight in weights.items()}, path)


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    # An option that only one of two releases knows cannot have been changed by the user.
    changed = [name for name in before if name in now and before[name] != now[name]]
    return [
        FINGERPRINTS.get(name)
        or f"--{name.replace('_', '-')} was {_shown(before[name])}, now {_shown(now[name])}"
        for name in changed
    ]


def _shown(value: object) -> str:
    if value in (None, [], ""):
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
