"""The GPU memory that an engine takes."""

from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from maskllm.config.engine import EngineOptions
from maskllm.errors import UserError
from maskllm.inference.replies import MOST_AT_ONCE
from maskllm.model import loading
from maskllm.model.attention_sizes import cached_values

GIB = 1 << 30
TAKEN = 0.85  # of a GPU's free memory, by all its engines
WORKING_BYTES = 3 * GIB  # of an engine: its CUDA context, graphs and logits
TYPICAL_TOKENS = 512  # of a sequence that is being written
# A step reads the weights and the whole cache, so a cache of several times the weights gains little more.
_TIMES_THE_WEIGHTS, _AMPLE_BYTES = 4, 8 * GIB
_LEAST_BYTES = GIB // 2  # vLLM rounds up to whole pages, and those of a recurrent state are large
_FILES = "model*.safetensors"


class EngineSizes(NamedTuple):
    weights: int
    token: int  # its keys and values

    @classmethod
    def of(cls, options: EngineOptions) -> "EngineSizes":
        config, itemsize = loading.load_config(options), 4 if options.dtype == "float32" else 2
        if hasattr(config, "quantization_config"):  # its weights' number is not their size
            source = loading.model_source(options.model)
            folder = source if Path(source).is_dir() else snapshot_download(source, allow_patterns=_FILES)
            weights = sum(file.stat().st_size for file in Path(folder).glob(_FILES))
        else:
            weights = itemsize * loading.empty_model(config, options.trust_remote_code).num_parameters()
        return cls(weights, itemsize * cached_values(config))

    @property
    def full_batch(self) -> int:
        return MOST_AT_ONCE * TYPICAL_TOKENS * self.token

    def cache(self, context: int, requests: int, free: int, gpus: int = 1) -> int:
        """For each of `gpus` with `free` bytes: what the requests can fill, as far as it pays and fits."""
        ample = min(self.full_batch, max(_AMPLE_BYTES, _TIMES_THE_WEIGHTS * self.weights))
        least = max(_LEAST_BYTES, 1.1 * context * self.token / gpus)
        wanted = min(requests * context * self.token, ample) / gpus
        needed = self.weights / gpus + least
        if free < needed:
            raise UserError(
                f"To write replies of up to {context:,} tokens with their prompts, the model needs "
                f"{needed / GIB:.1f} GiB on a GPU, and {free / GIB:.1f} GiB are free. Stop other programs on "
                "it, or raise --tensor-parallel."
            )
        return int(max(least, min(wanted, TAKEN * free - self.weights / gpus - WORKING_BYTES)))
