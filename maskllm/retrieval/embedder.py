"""Texts to unit vectors, with a Hugging Face encoder."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.utils.hub import cached_file

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.io.files import read_json
from maskllm.model import loading
from maskllm.model.attention import changing_lengths

Vectors: TypeAlias = NDArray[np.float32]

BATCH = {"cpu": 16, "cuda": 512}  # texts
LONGEST = 512  # of the encoder's own tokens


def dimensions(options: ModelOptions) -> int:
    """The length of a vector. A model that is no text encoder is refused."""
    config = loading.load_config(options)
    if config.is_encoder_decoder or not hasattr(config, "hidden_size"):
        raise UserError(f"--embedder {options.model} ({config.model_type}) is no text encoder. Leave it out.")
    return int(config.hidden_size)


class Embedder:
    def __init__(self, options: ModelOptions) -> None:
        self._name, self._device = options.model, loading.pick_device(options)
        source, dtype = loading.model_source(options.model), "float16" if self._on_gpu else "float32"
        self._tokenizer: Any = loading.load_tokenizer(options)
        with loading.explaining_failure("weights", options.model):
            self._model = transformers.AutoModel.from_pretrained(
                source, dtype=dtype, trust_remote_code=options.trust_remote_code
            ).to(self._device)
            # Where sentence-transformers keeps how a model's tokens become one vector.
            file = cached_file(source, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False)
        self._pooling = read_json(Path(file)) if file else {}
        positions = loading.max_positions(self._model.config) or LONGEST
        self._longest = min(LONGEST, positions, self._tokenizer.model_max_length)

    @property
    def _on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def __call__(self, texts: list[str]) -> Vectors:
        rows = self._tokenizer(texts, truncation=True, max_length=self._longest)["input_ids"]
        order = np.argsort([len(row) for row in rows], kind="stable")  # so that little is padding
        size = BATCH[self._device.type]
        batches = [[rows[n] for n in order[start : start + size]] for start in range(0, len(rows), size)]
        # Each batch gets one thread. Sums then have one order, whatever the number of cores.
        threads = 1 if self._on_gpu else torch.get_num_threads()
        with changing_lengths(), ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
            vectors = torch.cat(list(stack.enter_context(pool).map(self._embed, batches))).cpu()
        if not vectors.isfinite().all():
            raise UserError(f"--embedder {self._name} gives NaN or infinity. Use --device cpu, or another.")
        return vectors.numpy()[np.argsort(order)]

    @torch.inference_mode()
    def _embed(self, rows: list[list[int]]) -> torch.Tensor:
        pad = self._tokenizer.pad_token_id or 0
        lengths = torch.tensor([max(len(row), 1) for row in rows])
        longest = int(lengths.max())
        ids = torch.tensor([row + [pad] * (longest - len(row)) for row in rows], device=self._device)
        mask = (torch.arange(longest) < lengths[:, None]).to(self._device)
        states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        if self._pooling.get("pooling_mode_cls_token"):
            pooled = states[:, 0]
        elif self._pooling.get("pooling_mode_lasttoken"):
            pooled = states[torch.arange(len(rows)), lengths - 1]
        else:
            pooled = (states * mask[..., None]).sum(1)  # the mean, once it is normalised
        return torch.nn.functional.normalize(pooled)
