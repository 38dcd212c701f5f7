"""Options for mask learning."""

from dataclasses import dataclass

from maskllm.config.common import MaskOptions, ModelOptions, TensorParallelOptions
from maskllm.config.prune import PruneOptions
from maskllm.config.schema import Options, option, options_of
from maskllm.errors import UserError

WITHOUT_LOGITS = ("sr-ste", "fixed")  # recipes
_FOR_WEIGHTS = ("recipe", "loss", "weight_learning_rate")


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    """A named recipe, and changes to it."""

    recipe: str = option(
        "auto",
        "How to learn. auto is graded. fixed trains only the weights.",
        choices=("auto", "graded", "lean", "quick", "paper", "sr-ste", "fixed"),
    )
    loss: str | None = option(
        None, "Match the dense model's predictions, or the text's.", choices=("distill", "next-token")
    )
    state: str | None = option(
        None,
        "The number format of the optimizer's state: lean (integers), lean-fp32, or the paper's full one.",
        choices=("lean", "lean-fp32", "full"),
    )
    learning_rate: float | None = option(None, "The logits' rate; it falls to a tenth on a cosine.", above=0)
    momentum: float | None = option(
        None,
        "Adam's first beta for the logits. With 0, lean state is a byte a weight less.",
        minimum=0,
        maximum=0.95,
    )
    weight_learning_rate: float | None = option(
        None, "With --update-weights: the weights' rate, as a share of each layer's RMS weight.", above=0
    )
    scale: tuple[float, ...] = option((), "The logits' multiplier at the start and at the end.", above=0)
    temperature: tuple[float, ...] = option((), "The temperature at the start and at the end.", above=0)
    noise: float | None = option(None, "The multiplier of the Gumbel noise.", minimum=0)
    regularizer: float | None = option(None, "The reward for keeping large weights.", minimum=0)
    prior_strength: float | None = option(None, "How firmly the logits start at the prior.", minimum=0)
    saliency: float | None = option(
        None, "How much each weight's Wanda score adds to its first logit. With 0, noise does.", minimum=0
    )
    hard: bool | None = option(None, "Run the sampled pattern itself, not the soft mix of patterns.")
    fresh_noise: bool | None = option(None, "Draw a new mask for each micro-batch, not once a step.")

    def check(self) -> None:
        super().check()
        for name in ("scale", "temperature"):
            if len(getattr(self, name)) not in (0, 2):
                raise UserError(f"--{name} takes two numbers: its value at the start and at the end.")


@dataclass(frozen=True, kw_only=True)
class LearnOptions(RecipeOptions, PruneOptions, TensorParallelOptions, ModelOptions, MaskOptions):
    steps: int = option(2000, "Optimizer steps.", minimum=1, maximum=10**8)
    batch_size: int = option(4, "Windows in a step, over all workers.", minimum=1)
    prior: str = option(
        "sparsegpt", "The mask to start from: magnitude, wanda, sparsegpt, a mask file or a finished run."
    )
    workers: int = option(1, "Training processes in all, one for each GPU.", minimum=1)
    micro_batch: int | None = option(None, "Windows in one forward pass. Default: what fits.", minimum=1)
    recompute: int | None = option(
        None, "Blocks whose activations are recomputed to save memory. Default: as few as fit.", minimum=0
    )
    compile: bool | None = option(None, "Compile the blocks. Default: on a GPU, for 100 steps or more.")
    validate_every: int | None = option(
        None,
        "Steps between validations of the hard mask. Default: a tenth of the run, at least 100.",
        minimum=1,
    )
    eval_windows: int = option(64, "The most windows that a validation or test scores.", minimum=1)
    checkpoint_every: int = option(500, "Steps between checkpoints.", minimum=1)
    checkpoint_minutes: float = option(20.0, "Minutes between checkpoints, if that comes sooner.", above=0)
    keep_checkpoints: int = option(2, "How many checkpoints stay.", minimum=1)

    def check(self) -> None:
        super().check()
        if self.recipe in WITHOUT_LOGITS:
            if not self.update_weights:
                raise UserError(f"The {self.recipe} recipe trains the weights. Add --update-weights.")
            for name, spec in options_of(RecipeOptions).items():
                if name not in _FOR_WEIGHTS and getattr(self, name) != spec.default:
                    raise UserError(
                        f"{spec.flag} is for a mask's logits, and the {self.recipe} recipe has none. Drop "
                        "it; the weights' rate is --weight-learning-rate."
                    )
        if self.weight_learning_rate and not self.update_weights:
            raise UserError(
                "--weight-learning-rate does nothing while the weights are frozen. Add --update-weights."
            )


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    gpus: int = option(1, "The GPUs to plan for.", minimum=1)
    gpu_memory: float = option(80.0, "The memory of each GPU in GB, as it is sold.", above=0)
