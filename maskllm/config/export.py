"""Options for exporting."""

from dataclasses import dataclass

from maskllm.config.common import MaskOptions, ModelOptions, OutputOptions
from maskllm.config.schema import option

FORMATS = ("hf", "packed", "packed-fp8", "npz")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(ModelOptions, MaskOptions, OutputOptions):
    format: str = option(
        "hf",
        "What to write: a plain Hugging Face folder with zeros in place, the packed 2:4 form that is smaller "
        "and faster to serve, that with its weights rounded to 8 bits, or the mask alone. With no --mask, "
        "the model must be sparse already.",
        choices=FORMATS,
    )
