"""Options for exporting."""

from dataclasses import dataclass

from maskllm.config.common import MaskOptions, ModelOptions, OutputOptions
from maskllm.config.schema import Options, option
from maskllm.errors import UserError

PACKED_FORMATS = ("packed", "packed-fp8", "packed-fp8-dynamic", "packed-int4")
FORMATS = ("hf", *PACKED_FORMATS, "npz")


@dataclass(frozen=True, kw_only=True)
class FormatOptions(Options):
    format: str = option(
        "hf",
        "The form of the exported model. hf is a plain Hugging Face folder with zeros in place. packed "
        "stores only the kept weights, and is faster to serve. packed-fp8 rounds them to 8 bits, "
        "packed-fp8-dynamic rounds the activations too, and packed-int4 rounds the weights to 4 bits. npz "
        "is the mask alone. A run learns with the format's rounding.",
        choices=FORMATS,
    )
    dense_layers: str | None = option(
        None,
        "How a packed export stores its layers that are not sparse. fp8 rounds weights and activations, "
        "int4 only weights, and keep nothing. Default: fp8 if --format rounds, or else keep.",
        choices=("fp8", "int4", "keep"),
    )
    fp8_head: bool = option(False, "Round the output head of a packed export to FP8, to decode faster.")

    def check(self) -> None:
        super().check()
        if self.fp8_head and self.format not in PACKED_FORMATS:
            raise UserError(f"--fp8-head needs a packed --format, and this one is {self.format}.")
        if self.dense_format != "keep" and self.format not in PACKED_FORMATS:
            raise UserError(f"--dense-layers needs a packed --format, and this one is {self.format}.")

    @property
    def rounds_sparse(self) -> bool:
        """Whether the kept weights of the 2:4 layers are rounded."""
        return self.format.startswith("packed-")

    @property
    def rounds(self) -> bool:
        """Whether the export may change any weight."""
        return self.rounds_sparse or self.dense_format != "keep" or self.fp8_head

    @property
    def dense_format(self) -> str:
        """--dense-layers, with its default filled in."""
        return self.dense_layers or ("fp8" if self.rounds_sparse else "keep")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(ModelOptions, MaskOptions, FormatOptions, OutputOptions):
    """With no --mask, the model must be sparse already."""
