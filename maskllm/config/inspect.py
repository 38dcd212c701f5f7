"""Options for inspecting."""

from dataclasses import dataclass

from maskllm.config.common import ModelOptions
from maskllm.config.schema import option
from maskllm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class InspectOptions(ModelOptions):
    paths: tuple[str, ...] = option(
        (),
        "A mask, model, token store or run; or two masks to compare. A mask is checked against --model.",
        positional=True,
    )

    def check(self) -> None:
        super().check()
        if len(self.paths) > 2:
            raise UserError(f"Got {len(self.paths)} paths. Give one to describe, or two masks to compare.")
