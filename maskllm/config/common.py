"""Options that several commands share."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    model: str = option("", "A Hugging Face model: a hub name, a folder or an object-store URL.")
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")
    dtype: str = option(
        "auto",
        "The number format to compute in. Exports keep the model's own.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    device: str = option(
        "auto", "Where to compute; auto takes a GPU if any.", choices=("auto", "cpu", "cuda")
    )


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    out: str = option("", "The folder to write to.")


@dataclass(frozen=True, kw_only=True)
class MaskOptions(Options):
    mask: str = option(
        "", "A mask file, a run or a sparse model. Learning keeps this mask, and trains the weights."
    )


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    seed: int = option(
        0, "The seed for the order of samples and for all random choices.", minimum=0, maximum=2**31 - 1
    )


@dataclass(frozen=True, kw_only=True)
class TensorParallelOptions(Options):
    tensor_parallel: int = option(1, "How many GPUs of one node share each layer.", minimum=1)
