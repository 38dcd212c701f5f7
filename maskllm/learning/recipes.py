"""The named recipes, and their schedules."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from maskllm.config.learn import WITHOUT_LOGITS, LearnOptions, RecipeOptions
from maskllm.config.prune import METHODS
from maskllm.config.schema import options_of

L = TypeVar("L", bound=LearnOptions)

USUAL_STEPS = 500  # of a run that takes the graded recipe's rate as it stands
SHORT_RUN = 100  # steps; a shorter run cannot undo the bad choices where saliency overrides the prior
DEFAULTS = ("graded", "task", "blockwise")  # what `auto` picks from. Their rates follow the run's length
FULL_MOMENTUM = 0.9  # the paper's, which its state brings to a recipe that has none

# Of the last phase, on the sparse model's own replies.
OWN_WINDOWS = 0.5  # of a batch
LONGEST_REPLY = 512  # tokens; most loops have begun by then
TOKENS_AT_ONCE = 1 << 17  # of the windows that are answered together: fewer would leave a GPU idle
FEWEST_REFRESHES = 4


@dataclass(frozen=True)
class Recipe:
    """The fields that users may change are described in `RecipeOptions`."""

    name: str
    loss: str = "distill"
    hidden_weight: float = 0
    distill_temperature: float = 1
    own_replies: float = 0
    vary_prompts: float = 0
    state: str = "lean"
    learning_rate: float = 5e-4
    weight_learning_rate: float = 2.5e-3
    embedding_learning_rate: float = 0
    momentum: float = 0
    eps: float = 1e-6
    scale: tuple[float, ...] = (100, 1500)
    temperature: tuple[float, ...] = (4, 0.05)
    noise: float = 0.3
    regularizer: float = 2.7e-6
    prior_strength: float = 3
    saliency: float = 0
    hard: bool = False
    fresh_noise: bool = False

    @property
    def has_logits(self) -> bool:
        return self.name not in WITHOUT_LOGITS

    @property
    def by_blocks(self) -> bool:
        return self.name == "blockwise"


# The default's settings do not depend on the size of the weights, so it suits any model.
_GRADED = Recipe(
    "graded",
    learning_rate=3.3e-4,
    weight_learning_rate=4e-3,
    momentum=0.8,
    scale=(400, 1500),
    noise=0,
    regularizer=0,
    prior_strength=0.6,
    saliency=1.2,
)
RECIPES = {
    "graded": _GRADED,
    # A task's answers are few and sure, so they teach little. Its prompts and the blocks' outputs teach more.
    "task": replace(
        _GRADED,
        name="task",
        hidden_weight=64,
        distill_temperature=2,
        own_replies=0.25,
        vary_prompts=0.2,
        weight_learning_rate=1.2e-3,
    ),
    "blockwise": replace(_GRADED, name="blockwise"),
    "paper": Recipe(
        "paper",
        loss="next-token",
        state="full",
        eps=1e-5,
        scale=(100, 500),
        noise=1,
        regularizer=1e-5,
        fresh_noise=True,
    ),
    "sr-ste": Recipe("sr-ste", loss="next-token"),
    "fixed": Recipe("fixed", hard=True),
}


def recipe_of(options: LearnOptions) -> Recipe:
    # A former recipe is only a name: `as_begun` takes its values from the run that it resumes.
    recipe = RECIPES.get("graded" if options.recipe == "auto" else options.recipe, Recipe(options.recipe))
    if recipe.name == "task" and options.update_weights:
        recipe = replace(recipe, learning_rate=1e-4)  # the weights do a part of the mask's work
    if recipe.name in DEFAULTS:
        # Rounded, since a checkpoint compares it and machines differ in the last digit of a power.
        pace = (USUAL_STEPS / options.steps) ** 0.25
        rate = round(recipe.learning_rate * pace, 8)
        if options.update_weights:
            recipe = replace(
                recipe, weight_learning_rate=round(recipe.weight_learning_rate * min(pace, 1), 8)
            )
        shortfall = max(SHORT_RUN / options.steps, 1) if options.prior in METHODS else 1
        strength = round(recipe.prior_strength * math.sqrt(shortfall), 2)
        recipe = replace(recipe, learning_rate=rate, prior_strength=strength)
    if options.update_weights and not recipe.by_blocks:
        recipe = replace(
            recipe, embedding_learning_rate=(options.weight_learning_rate or recipe.weight_learning_rate) / 2
        )
    if (options.state or recipe.state) == "full":
        recipe = replace(recipe, momentum=recipe.momentum or FULL_MOMENTUM)
    changes = {key: getattr(options, key) for key in options_of(RecipeOptions) if key != "recipe"}
    recipe = replace(recipe, **{key: value for key, value in changes.items() if value not in (None, ())})
    return (
        recipe
        if recipe.loss == "distill"
        else replace(recipe, hidden_weight=0, distill_temperature=1, own_replies=0, vary_prompts=0)
    )


def for_a_task(options: L) -> L:
    """With the recipe that `auto` means where all of the text is chats, prompts or pairs."""
    suits = options.recipe == "auto" and options.loss != "next-token"
    return (
        replace(options, recipe="task")
        if suits and getattr(options, "objective", "") == "causal"
        else options
    )


@dataclass(frozen=True)
class Schedule:
    """The recipe at one step."""

    scale: float
    temperature: float
    regularizer: float
    rate_factor: float

    @classmethod
    def at(cls, recipe: Recipe, progress: float) -> "Schedule":
        def between(ends: tuple[float, ...]) -> float:
            return ends[0] + progress * (ends[1] - ends[0])

        return cls(
            scale=between(recipe.scale),
            temperature=between(recipe.temperature),
            regularizer=between((recipe.regularizer, 0)),
            rate_factor=0.1 + 0.45 * (1 + math.cos(math.pi * progress)),
        )
