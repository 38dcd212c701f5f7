"""What makes two runs the same run. Run folders and checkpoints both store this, and compare it to resume."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, TypeAlias, TypeVar

from maskllm.config.cluster import JobOptions
from maskllm.config.decision import DecisionOptions
from maskllm.config.learn import FORMER_RECIPES, LearnOptions, RecipeOptions
from maskllm.config.retrieval import IndexOptions, SearchOptions
from maskllm.config.run import RunOptions
from maskllm.config.schema import options_of
from maskllm.errors import UserError
from maskllm.learning.auto import EXPERTS
from maskllm.learning.plan import learned_pattern
from maskllm.learning.recipes import DEFAULTS, Recipe, recipe_of

Identity: TypeAlias = dict[str, Any]
L = TypeVar("L", bound=LearnOptions)

GENERATED, SELECTED = "generated text", "text that --like selects"  # the keys of their fingerprints
JUDGING = "judging"  # the key of how the results are judged, which learning does not depend on

# These say where and how fast a run goes, and how it is watched. They may change when it is resumed.
_FREE = {
    *("workers", "tensor_parallel", "micro_batch", "recompute", "compile", "device", "dtype"),
    *("validate_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    *("trust_remote_code", "method", "fp8_head", "out", "engine", "max_hours"),
    *options_of(JobOptions),
    *options_of(DecisionOptions),
}
# Fingerprints stand for these: files may move, and only the text that comes of the others matters.
_FINGERPRINTED = {
    *("model", "data", "validation_data", "test_data", "prior", "mask"),
    *("prompts", "generated_share"),
    *options_of(IndexOptions),
    *options_of(SearchOptions),
}
# These may change when a run is extended to more steps, since their defaults follow its length.
_WEIGHT_RATES = {"weight_learning_rate", "embedding_learning_rate"}
_SCHEDULE = {"steps", "learning_rate", "prior_strength", *_WEIGHT_RATES}
# Every other option decides the result, and so does each one that is added later.
_OPTIONS = options_of(RunOptions).keys() - _FREE - _FINGERPRINTED


def identity_of(options: LearnOptions, seq_len: int, fingerprints: Mapping[str, str]) -> Identity:
    """All that decides the result. Defaults are filled in, so spelling one out changes nothing."""
    recipe = asdict(recipe_of(options))
    identity = {name: getattr(options, name) for name in sorted(_OPTIONS) if hasattr(options, name)}
    identity |= {"recipe": recipe.pop("name"), **recipe}
    identity |= {"pattern": str(learned_pattern(options)), "seq_len": seq_len}
    # Formats that keep every bit are learned alike.
    identity["format"] = options.format if options.rounds_sparse else "hf"
    identity["dense_layers"] = options.dense_format
    return _as_stored({**fingerprints, **identity})


def rescheduled(stored: Identity, now: Identity) -> bool:
    """Whether `now` asks for other steps than the stored run: an extension, or a mistyped one put right."""
    return "steps" in stored and now["steps"] != stored["steps"]


def require_steps_left(stored: Identity, now: Identity, done: int, folder: object) -> None:
    """`stored` is the identity of the newest checkpoint, which has `done` steps."""
    if rescheduled(stored, now) and now["steps"] <= done:
        raise UserError(
            f"{folder} has learned {done} steps: --steps was {stored['steps']}, now {now['steps']}. "
            f"Give more than {done}, or choose a new folder."
        )


def changes(stored: Identity, now: Identity) -> list[str]:
    """What differs, in words."""
    stored = stored and _before_each_setting() | stored
    free = _SCHEDULE if rescheduled(stored, now) else set()
    if bool(stored.get("embedding_learning_rate")) != bool(now.get("embedding_learning_rate")):
        free = free - {"embedding_learning_rate"}  # it decides which tensors a checkpoint holds
    return [
        f"--{name.replace('_', '-')} was {_shown(stored.get(name))}, now {_shown(now[name])}"
        if name in _OPTIONS
        else f"the {name}"
        for name in now
        if stored and stored.get(name) != now[name] and name not in (*free, JUDGING)
    ]


def require_same(stored: Identity, now: Identity, folder: object) -> None:
    if changed := changes(stored, now):
        raise UserError(
            f"{folder} holds a run with other settings. What changed: {'; '.join(changed)}. "
            "Undo the change to resume that run, or choose a new folder."
        )


def as_begun(options: L, stored: Identity) -> L:
    """A run that began under earlier defaults goes on with them, where the user has set nothing else."""
    stored = stored and _before_each_setting() | stored
    begun, kept = stored.get("recipe"), {"test_examples"}  # a later --margin must not move the split
    if options.recipe in ("auto", begun) and begun in (*DEFAULTS, *FORMER_RECIPES) and not options.mask:
        options = replace(options, recipe=begun)
    if options.recipe in FORMER_RECIPES:
        if options.recipe != begun:
            raise UserError(
                f"--recipe {options.recipe} only resumes a run that began with it. Leave it out: the default "
                "learns a better mask."
            )
        kept |= options_of(RecipeOptions).keys() - (set() if options.update_weights else _WEIGHT_RATES)
    if options.update_weights and stored.get("update_weights") and not stored["embedding_learning_rate"]:
        kept |= _WEIGHT_RATES  # from before the embeddings were trained
    if begun == "task":
        kept |= {name for name in ("own_replies", "vary_prompts") if not stored[name]}
    if stored.get("prune_only") == list(EXPERTS):
        kept.add("prune_only")  # which a mixture of experts takes by default
    if stored.get("dense_layers") == "keep" and options.format != "hf":
        kept.add("dense_layers")  # it may be from before they were rounded
    unset = (name for name in kept & stored.keys() if getattr(options, name, 0) in (None, ()))
    return replace(options, **{name: stored[name] for name in unset})


def _before_each_setting() -> Identity:
    """A stored run that is from before a setting did what that setting's default does."""
    defaults = {name: options_of(RunOptions)[name].default for name in _OPTIONS} | asdict(Recipe(""))
    return _as_stored(defaults | {GENERATED: "", SELECTED: "", "test_examples": 0, "dense_layers": "keep"})


def _as_stored(values: Identity) -> Identity:
    return dict(json.loads(json.dumps(values)))


def _shown(value: object) -> str:
    if value in (None, [], ""):
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
