"""The options grouped by what a user is doing, for `--help` and the reference page."""

from collections.abc import Collection, Iterable

from maskllm.config.cluster import JobOptions
from maskllm.config.common import ModelOptions
from maskllm.config.data import DataOptions, ObjectiveOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.export import ExportOptions
from maskllm.config.learn import RecipeOptions
from maskllm.config.prune import SensitivityOptions
from maskllm.config.retrieval import IndexOptions, SearchOptions
from maskllm.config.schema import Option, options_of
from maskllm.config.serve import ChatOptions, ServeOptions

# An option goes under the first title that has it.
TASKS: dict[str, Collection[str]] = {
    "The options that most users need": (
        *("model", "data", "out", "steps", "seq_len", "batch_size", "workers", "update_weights", "format"),
    ),
    "Loading the model": options_of(ModelOptions),
    "Text that the model writes": ("prompts", "generated_share", "engine"),
    "Selecting text for a domain": ("index", *options_of(SearchOptions), *options_of(IndexOptions)),
    "Prefix and span objectives": options_of(ObjectiveOptions),
    "Reading text": options_of(DataOptions),
    "Choosing what to prune, and the mask to start from": ("prior", "mask", *options_of(SensitivityOptions)),
    "Tuning how the mask is learned": options_of(RecipeOptions),
    "Fitting into GPU memory": (
        "gpus",
        "gpu_memory",
        "tensor_parallel",
        "micro_batch",
        "recompute",
        "compile",
    ),
    "Validation and checkpoints": (
        *("validate_every", "eval_windows", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    ),
    "Running on a cluster": options_of(JobOptions),
    "Scoring and exporting": options_of(EvalOptions) | options_of(ExportOptions),
    "Serving speed": ("prompt_tokens", "batch_sizes", "context", "update_report"),
    "Serving": options_of(ServeOptions) | options_of(ChatOptions),
}


def by_task(options: Iterable[Option]) -> dict[str, list[Option]]:
    left, groups = list(options), {}
    for title, names in TASKS.items():
        groups[title] = [option for name in names for option in left if option.name == name]
        left = [option for option in left if option.name not in names]
    return {title: found for title, found in (groups | {"Other options": left}).items() if found}
