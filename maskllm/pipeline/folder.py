"""A run's folder: what it holds, how far the run has come, and whether a command may go on with it."""

import logging
import secrets
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from maskllm.config import Config
from maskllm.config.data import TextOptions
from maskllm.config.file import config_text
from maskllm.config.run import RunOptions
from maskllm.config.schema import options_of
from maskllm.errors import UserError
from maskllm.io import record
from maskllm.io.compact import CompactFile
from maskllm.io.storage import Location
from maskllm.learning import Prior, stored_identity
from maskllm.learning.identity import (
    GENERATED,
    JUDGING,
    SELECTED,
    Identity,
    as_begun,
    changes,
    identity_of,
    require_same,
    require_steps_left,
    rescheduled,
)
from maskllm.learning.record.checkpoints import newest_checkpoint, save_compact
from maskllm.masks import load_mask
from maskllm.pipeline.results import NAMES, PACKED, Results

log = logging.getLogger(__name__)

VERSION = 3
STATE = "run.json"
_OF_TOKENS = ("model", *options_of(TextOptions))
_OF_SELECTION = (*_OF_TOKENS, "split", "seq_len", SELECTED)


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What the learned mask is compared with. The keys are those of `RunReport.perplexity`."""

    perplexity: dict[str, float]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Training:
    """How the learning went. All but `standing` are fields of `RunReport`."""

    history: list[dict[str, Any]]
    best_step: int
    tokens: int
    seconds: float
    workers: int
    gpus: int
    device: str
    weights_changed: bool
    notes: list[str]
    standing: list[float] = field(default_factory=list)  # the result's on validation; higher is better


@dataclass(frozen=True, kw_only=True)
class State:
    """Stored as run.json. A stage that is finished has its entry."""

    settings: Identity
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    baseline: Baseline | None = None
    training: Training | None = None
    generated: list[int] = field(default_factory=list)  # tokens asked for: at first, then by each extension
    seconds: float = 0  # that the rounds of --max-hours have taken
    round_before: Training | None = None  # the learning that an extension went on from
    gave_way: bool = False  # the result is that round's, since the extension did not beat it
    finished: Identity = field(default_factory=dict)  # of the results in place, even during an extension
    packed: list[Any] = field(default_factory=list)  # the format options of their packed export
    publishing: list[str] = field(default_factory=list)  # results that are whole, and on their way into place
    earlier: str = ""  # where those that they replace go, until all have gone


class RunFolder(Results):
    def __init__(self, out: str) -> None:
        super().__init__(Location(out))
        self.staged = Results(self.root / "unfinished")
        self.round_before = Results(self.root / "round-before")  # one that was learned, but never exported
        self.tokens = self.root / "tokens"
        self.generated = self.root / "generated"
        self.replies = self.root / "replies"
        self.index = self.root / "index"
        self.selected = self.root / "selected"
        self.prior = self.root / "prior.safetensors"
        self.prior_weights = self.root / "prior-weights.safetensors"  # if they are not the model's
        self.checkpoints = self.root / "checkpoints"

    def holds(self, identity: Identity, packing: list[Any] | None = None) -> bool:
        """Whether this run's results are in place, with the packed export that `packing` asks for."""
        state = self.load()
        if not state or state.publishing or state.finished.get("steps") != identity["steps"]:
            return False
        if state.finished.get(JUDGING, "") != identity[JUDGING]:
            return False
        is_packed = not packing or (state.packed == packing and self.packed.exists())
        return is_packed and self.is_whole() and not changes(state.finished, identity)

    def save_prior(self, prior: Prior) -> None:
        self.prior_weights.delete()
        save_compact(prior.weights, self.prior_weights)
        prior.mask.save(self.prior)

    def load_prior(self) -> Prior:
        mask = load_mask(str(self.prior))
        return Prior(mask, CompactFile(self.prior_weights.fetch()) if mask.weights_changed else {})

    def learned(self, state: State) -> Results | None:
        """Where all lies that the export needs of the learning, if that has ended."""
        extending = state.finished and rescheduled(state.finished, state.settings)
        places = [self.staged] if extending else [self.staged, self]
        for place in [self.round_before, self] if state.gave_way else places:
            has_weights = place.weights.exists() or place.is_whole()
            if state.training and place.mask.exists() and (has_weights or not state.training.weights_changed):
                return place
        return None

    def begun_as(self, steps: int) -> Identity:
        """The identity that a run of so many steps must go on with; empty if nothing is learned here."""
        stored = self.load()
        if not stored or not (stored.finished or stored.training or self.checkpoints.size()):
            return {}
        return stored.finished if stored.finished.get("steps") == steps else stored.settings

    def state_for(self, identity: Identity) -> State:
        """The stored state if it is of this run, and a new one if nothing learned would be lost."""
        require_same(begun := self.begun_as(identity["steps"]), identity, self.root)
        stored = self.load()
        if not stored or (not begun and changes(stored.settings, identity)):
            return State(settings=identity)
        if not rescheduled(stored.settings, identity):
            return replace(stored, settings=identity)
        done, checkpointed = newest_checkpoint(self.checkpoints)
        if begun and not checkpointed and (stored.finished or stored.training):
            raise UserError(
                f"{self.root} has no checkpoint left, so it cannot be extended. Give it as --prior to a new "
                "run, with another --out."
            )
        require_steps_left(checkpointed, identity, done, self.root)
        # Text that is not yet written was asked for by other steps, perhaps by far too many.
        last = self.generated / str(len(stored.generated) - 1)
        generated = (
            stored.generated if stored.training or (last / "tokens").exists() else stored.generated[:-1]
        )
        return replace(stored, settings=identity, training=None, gave_way=False, generated=generated)

    def begin(self, state: State, given: Config, generated: int) -> State:
        """Store the state that `state_for` gave, with so many `generated` tokens, and clear what is stale."""
        if (earlier := self.load()) and state.id != earlier.id:  # an extension keeps its id, and its text
            changed = {name for name, value in state.settings.items() if earlier.settings.get(name) != value}
            costly = ["index"] * bool(changed.intersection(_OF_SELECTION))
            self._retire(
                [*costly, *["generated"] * (GENERATED in changed)], self.free_place("other-settings")
            )
            if changed.intersection(_OF_TOKENS):
                self.tokens.delete()
            self.selected.delete()
            self.replies.delete()
            state = replace(state, generated=[] if GENERATED in changed else earlier.generated)
        if state.training is None:
            if earlier and earlier.training and state.id == earlier.id:
                self._set_aside(earlier)
                state = replace(state, round_before=replace(earlier.training, history=[]))
            self.staged.root.delete()
        elif earlier and earlier.settings.get(JUDGING, "") != state.settings[JUDGING]:
            self.staged.report.delete()
        if (more := generated - sum(state.generated)) > 0:
            state = replace(state, generated=[*state.generated, more])
        self.save(state)
        (self.root / "config.yaml").write_bytes(
            config_text(replace(given, address=""), [RunOptions]).encode()
        )
        return state

    def publish(self, packing: list[Any], whole: bool) -> None:
        """Put the staged results in place: the `whole` set, or the packed export alone."""
        state = self.load()
        assert state
        if whole:
            self.staged.take_labels(self)
            state = replace(state, round_before=None)
        earlier = self.free_place(f"{(state.finished or state.settings)['steps']}-steps")
        finished, names = (state.settings, list(NAMES)) if whole else (state.finished, [PACKED])
        self.save(replace(state, finished=finished, packed=packing, publishing=names, earlier=earlier))
        self.end_publishing()

    def end_publishing(self) -> None:
        """The state records each phase, so the next command completes what a kill cut off."""
        if not (state := self.load()) or not state.publishing:
            return
        if state.earlier:
            self._retire(state.publishing[::-1], state.earlier)
            self.save(replace(state, earlier=""))
        self.staged.move(state.publishing, self.root)
        if self.report.name in state.publishing or not self.staged.root.children():
            self.staged.root.delete()
            self.round_before.root.delete()
            self.weights.delete()
        self.save(replace(state, publishing=[], earlier=""))

    def load(self) -> State | None:
        if not (file := self.root / STATE).exists():
            return None
        with record.reading(file, VERSION, "Restore it, or choose another --out.") as (stored, version):
            if version == 1:
                stored["settings"] = self._upgraded(stored["settings"])
            baseline, training = stored.pop("baseline"), stored.pop("training")
            before = stored.pop("round_before", None)
            if version < 3 and baseline and any("cannot teach" in note for note in baseline["notes"]):
                stored["settings"]["loss"] = "next-token"  # they stored the loss that was asked for
            if version < 3 and training and self.is_whole():
                stored["finished"] = stored["settings"]
            return State(
                baseline=baseline and Baseline(perplexity=baseline["perplexity"], notes=baseline["notes"]),
                training=training and Training(**training),
                round_before=before and Training(**before),
                **stored,
            )

    def save(self, state: State) -> State:
        record.write(self.root / STATE, VERSION, asdict(state))
        return state

    def _set_aside(self, state: State) -> None:
        if self.learned(state) is self.staged:
            self.round_before.root.delete()
            self.staged.root.move(self.round_before.root)

    def _retire(self, names: list[str], place: str) -> None:
        if moved := self.move(names, self.root / place):
            log.info("Kept the earlier %s in %s.", ", ".join(sorted(moved)), self.root / place)

    def _upgraded(self, given: dict[str, Any]) -> Identity:
        """Version 1 stored the options as they were given. Only the checkpoints say what `auto` meant."""
        options = Config(**{name: given[name] for name in given.keys() & options_of(Config)})
        prior = given.get("prior_mask", options.prior)
        fingerprints = {"model": given["model"], "data": given["data"], "prior": prior, GENERATED: ""}
        return identity_of(
            as_begun(options, stored_identity(self.checkpoints)), options.seq_len or 0, fingerprints
        )
