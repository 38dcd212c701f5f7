"""Options for mask learning."""

from dataclasses import dataclass

from maskllm.config.common import MaskOptions, ModelOptions, TensorParallelOptions
from maskllm.config.export import FormatOptions
from maskllm.config.prune import PruneOptions
from maskllm.config.schema import Options, option, options_of
from maskllm.errors import UserError

WITHOUT_LOGITS = ("sr-ste", "fixed")  # recipes
FORMER_RECIPES = ("lean", "quick")  # stored runs and their configs name them
_FOR_WEIGHTS = (
    "recipe",
    "loss",
    "hidden_weight",
    "distill_temperature",
    "own_replies",
    "vary_prompts",
    "weight_learning_rate",
    "embedding_learning_rate",
)
_FOR_WHOLE_MODELS = (
    "tensor_parallel",
    "own_replies",
    "vary_prompts",
    "hidden_weight",
    "distill_temperature",
    "embedding_learning_rate",
)


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    """A named recipe, and changes to it."""

    recipe: str = option(
        "auto",
        "A named set of learning settings. auto picks task for chats and prompts, and otherwise graded. "
        "blockwise holds one block on the GPU at a time. fixed keeps the mask and trains the weights.",
        choices=("auto", "graded", "task", "blockwise", "paper", "sr-ste", "fixed"),
        unlisted=FORMER_RECIPES,
    )
    loss: str | None = option(
        None,
        "distill matches the dense model's predictions; next-token predicts the text.",
        choices=("distill", "next-token"),
    )
    hidden_weight: float | None = option(
        None,
        "The weight of a loss on each block's output. Above 0, prompts are distilled too, not only answers.",
        minimum=0,
    )
    distill_temperature: float | None = option(
        None, "Softens both predictions before they are compared.", above=0
    )
    own_replies: float | None = option(
        None,
        "The share of the steps, at the end, that also distil on the sparse model's own replies to prompts.",
        minimum=0,
        maximum=1,
    )
    vary_prompts: float | None = option(
        None,
        "When the text repeats: the chance that a prompt's token is swapped for a similar one.",
        minimum=0,
        maximum=1,
    )
    state: str | None = option(
        None,
        "The number format of the optimizer's state: lean (integers), lean-fp32, or the paper's full one.",
        choices=("lean", "lean-fp32", "full"),
    )
    learning_rate: float | None = option(
        None, "The learning rate of the mask's logits. It falls to a tenth on a cosine schedule.", above=0
    )
    momentum: float | None = option(
        None,
        "Adam's beta1 for the logits. 0 saves one byte of GPU memory for each weight.",
        minimum=0,
        maximum=0.95,
    )
    weight_learning_rate: float | None = option(
        None,
        "With --update-weights: the kept weights' learning rate, as a share of each layer's RMS weight.",
        above=0,
    )
    embedding_learning_rate: float | None = option(
        None,
        "With --update-weights: the rate of the norms, embeddings and output head, as a share of each row's "
        "RMS. 0 freezes them. Default: half of --weight-learning-rate.",
        minimum=0,
    )
    scale: tuple[float, ...] = option(
        (), "What the logits are multiplied by before the softmax, at the start and at the end.", above=0
    )
    temperature: tuple[float, ...] = option(
        (), "The softmax's temperature at the start and at the end.", above=0
    )
    noise: float | None = option(None, "How much Gumbel noise is added to the logits.", minimum=0)
    regularizer: float | None = option(
        None, "The weight of a loss term that favours keeping large weights.", minimum=0
    )
    prior_strength: float | None = option(
        None, "How much higher the logits start for the weights that the prior keeps.", minimum=0
    )
    saliency: float | None = option(
        None,
        "How much higher the logits start for important weights. 0 adds random noise instead.",
        minimum=0,
    )
    hard: bool | None = option(
        None, "Train with one pattern in each group, not with a weighted mix of patterns."
    )
    fresh_noise: bool | None = option(None, "Draw a new mask for each micro-batch, not once a step.")

    def check(self) -> None:
        super().check()
        for name in ("scale", "temperature"):
            if len(getattr(self, name)) not in (0, 2):
                raise UserError(f"--{name} takes two numbers: its value at the start and at the end.")


@dataclass(frozen=True, kw_only=True)
class LearnOptions(
    RecipeOptions, PruneOptions, TensorParallelOptions, ModelOptions, MaskOptions, FormatOptions
):
    steps: int = option(
        2000, "Optimizer steps. A larger number on the same --out extends that run.", minimum=1, maximum=10**8
    )
    batch_size: int = option(
        4, "Windows (sequences of --seq-len tokens) in a step, over all workers.", minimum=1
    )
    block_windows: int = option(
        1024, "With --recipe blockwise: the most windows that a block learns from, in turns.", minimum=1
    )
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
        "Steps between validations. Default: a tenth of the run, at least 100.",
        minimum=1,
    )
    eval_windows: int = option(64, "The most windows that a validation or test scores.", minimum=1)
    checkpoint_every: int = option(500, "Steps between checkpoints.", minimum=1)
    checkpoint_minutes: float = option(20.0, "Minutes between checkpoints, if that comes sooner.", above=0)
    keep_checkpoints: int | None = option(
        None, "How many checkpoints stay. Default: 2, or 1 with trained weights.", minimum=1
    )

    @property
    def by_blocks(self) -> bool:
        return self.recipe == "blockwise"

    @property
    def kept_checkpoints(self) -> int:
        return self.keep_checkpoints or (1 if self.update_weights else 2)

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
        if self.by_blocks:
            self._check_blockwise()
        taught = self.hidden_weight or self.own_replies or self.vary_prompts
        if self.loss == "next-token" and (taught or self.distill_temperature not in (None, 1)):
            raise UserError(
                "--hidden-weight, --distill-temperature, --own-replies and --vary-prompts need a teacher. "
                "Use --loss distill."
            )
        for name in ("weight_learning_rate", "embedding_learning_rate"):
            if getattr(self, name) and not self.update_weights:
                flag = options_of(RecipeOptions)[name].flag
                raise UserError(f"{flag} does nothing while the weights are frozen. Add --update-weights.")

    def _check_blockwise(self) -> None:
        if self.loss == "next-token":
            raise UserError(
                "The blockwise recipe learns from the dense model's blocks, so it has no next-token loss. "
                "Give the dense original as --model, and leave out --loss."
            )
        for name in _FOR_WHOLE_MODELS:
            if getattr(self, name) not in (0, (spec := options_of(LearnOptions)[name]).default):
                raise UserError(f"{spec.flag} does not apply to the blockwise recipe. Leave it out.")
