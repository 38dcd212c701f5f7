"""A run's config with nothing left open. `pipeline/spec.py` makes it, and the stages only read it."""

from dataclasses import dataclass

from maskllm.config import Config
from maskllm.config.schema import option


@dataclass(frozen=True, kw_only=True)
class Settled(Config):
    """Shorthands are expanded, and paths are absolute, since workers have other working folders."""

    seq_len: int = option(0, "", minimum=2)
    device: str = option("", "", choices=("cpu", "cuda"))
    loss: str = option("", "", choices=("distill", "next-token"))
    answers_prompts: bool = option(False, "Whether --data holds prompts alone, for the model to answer.")
    packed_windows: bool = option(False, "Whether windows need an attention mask of their own.")

    @property
    def packing(self) -> list[str | bool]:
        """What tells one packed export of a model from another; empty if none is asked for."""
        return [self.format, self.fp8_head] if self.format != "hf" else []
