"""A run's folder: what it holds, how far the run has come, and whether a command may go on with it."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from maskllm.config import Config
from maskllm.config.data import TextOptions
from maskllm.config.file import config_text
from maskllm.config.run import RunOptions
from maskllm.config.schema import options_of
from maskllm.errors import UserError
from maskllm.io import files, lease
from maskllm.io.storage import Location
from maskllm.learning import Prior, stored_identity
from maskllm.learning.identity import (
    SELECTED,
    Identity,
    as_begun,
    changes,
    extends,
    identity_of,
    require_same,
)
from maskllm.masks import load_mask

VERSION = 2
STATE = "run.json"
GENERATED = "generated text"  # the identity's fingerprint of what the model writes
_OF_TOKENS = ("model", *options_of(TextOptions))
_OF_SELECTION = (*_OF_TOKENS, "split", "seq_len", SELECTED)


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What the learned mask is compared with. The keys are those of `RunReport.perplexity`."""

    perplexity: dict[str, float]
    generations: dict[str, dict[str, str]]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Training:
    """How the learning went, in the fields of `RunReport`."""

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

    settings: Identity
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    baseline: Baseline | None = None
    training: Training | None = None
    generated: list[int] = field(default_factory=list)  # tokens asked for: at first, then by each extension
    packed: list[Any] = field(default_factory=list)  # the format options of the packed export


class RunFolder:
    def __init__(self, out: str) -> None:
        self.root = Location(out)
        self.tokens = self.root / "tokens"
        self.generated = self.root / "generated"
        self.replies = self.root / "replies"
        self.index = self.root / "index"
        self.selected = self.root / "selected"
        self.prior = self.root / "prior.safetensors"
        self.prior_weights = self.root / "prior-weights.safetensors"  # if they are not the model's
        self.checkpoints = self.root / "checkpoints"
        self.mask = self.root / "mask.safetensors"
        self.weights = self.root / "weights.safetensors"  # trained ones, until the model holds them
        self.model = self.root / "model"
        self.packed = self.root / "packed"
        self.report = self.root / "report.json"

    def require_ours(self) -> None:
        self.root.require_output(STATE, lease.FILE_NAME)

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

    def begun_as(self) -> Identity:
        """The identity of what has been learned here; empty if nothing has."""
        stored = self.load()
        return stored.settings if stored and (stored.training or self.checkpoints.size()) else {}

    def state_for(self, identity: Identity) -> State:
        """The stored state if it is of this run, and a new one if nothing learned would be lost."""
        require_same(self.begun_as(), identity, self.root)
        stored = self.load()
        if not stored or changes(stored.settings, identity):
            return State(settings=identity)
        if not extends(stored.settings, identity):
            return stored
        if stored.training and not stored_identity(self.checkpoints):
            raise UserError(
                f"{self.root} has no checkpoint left, so it cannot be extended. Give it as --prior to a new "
                "run, with another --out."
            )
        return replace(stored, settings=identity, training=None, packed=[])

    def begin(self, state: State, given: Config) -> None:
        """Store the state that `state_for` gave, and remove what it makes stale."""
        if earlier := self.load():
            changed = {name for name, value in state.settings.items() if earlier.settings.get(name) != value}
            if changed.intersection(_OF_TOKENS):
                self.tokens.delete()
            if changed.intersection(_OF_SELECTION):
                self.index.delete()
            if state.id != earlier.id:  # an extension keeps its id, and its text
                self.selected.delete()
                self.replies.delete()
            if GENERATED in changed:
                self.generated.delete()
            else:
                state.generated = earlier.generated
        self.save(state)
        text = config_text(replace(given, address=""), [RunOptions])
        (self.root / "config.yaml").write_bytes(text.encode())
        if state.training is None:  # a shorter run's results, which the best checkpoint stands in for
            for result in (self.report, self.root / "report.html", self.mask, self.model, self.packed):
                result.delete()

    def load(self) -> State | None:
        file = self.root / STATE
        if not file.exists():
            return None
        try:
            stored = json.loads(file.read_bytes())
            files.check_version(str(file), version := stored.pop("version", None), VERSION)
            if version == 1:
                stored["settings"] = self._upgraded(stored["settings"])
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

    def _upgraded(self, given: dict[str, Any]) -> Identity:
        """Version 1 stored the options as they were given. Only the checkpoints say what `auto` meant."""
        options = Config(**{name: given[name] for name in given.keys() & options_of(Config)})
        prior = given.get("prior_mask", options.prior)
        fingerprints = {"model": given["model"], "data": given["data"], "prior": prior, GENERATED: ""}
        return identity_of(
            as_begun(options, stored_identity(self.checkpoints)), options.seq_len or 0, fingerprints
        )


def save_weights(weights: Mapping[str, Tensor], file: Location) -> None:
    if weights:
        with file.writing_file() as path:
            save_file({name: weight.cpu().contiguous() for name, weight in weights.items()}, path)
