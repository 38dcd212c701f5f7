"""Texts to unit vectors. sentence-transformers runs the embedder, with the modules that it declares."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.utils.hub import cached_file

from maskllm.config.common import ModelOptions
from maskllm.errors import UserError
from maskllm.io.files import read_json
from maskllm.model import loading
from maskllm.model.attention import changing_lengths

Vectors: TypeAlias = NDArray[np.float32]

BATCH = {"cpu": 16, "cuda": 512}  # texts
_PROBE = "High tide in Brest is at 12:05, said the harbour master."  # indexes hold its vector


class Behaviour(NamedTuple):
    """What an embedder does, whatever its files look like."""

    probe: list[float]
    as_version_1: bool  # whether an index of format version 1 pooled it as it declares


def behaviour(options: ModelOptions) -> Behaviour:
    embedder = Embedder(options)
    return Behaviour([round(value, 5) for value in embedder.probe.tolist()], embedder.is_as_version_1())


class Embedder:
    def __init__(self, options: ModelOptions) -> None:
        self._name, self._device = options.model, loading.pick_device(options)
        self._source, self._on_gpu = loading.model_source(options.model), self._device.type == "cuda"
        with loading.explaining_failure("weights", options.model):
            from sentence_transformers import SentenceTransformer

            self._model: Any = SentenceTransformer(
                self._source,
                device=str(self._device),
                trust_remote_code=options.trust_remote_code,
                model_kwargs={"dtype": torch.float16 if self._on_gpu else torch.float32},
            )
            tokenizer = self._model.tokenizer
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            # The first call also sets the tokenizer up, which threads must not do at once.
            self.probe = self([_PROBE])[0]

    def __call__(self, texts: list[str]) -> Vectors:
        order = np.argsort(list(map(len, texts)), kind="stable")  # so that little is padding
        size = BATCH[self._device.type]
        batches = [[texts[n] or " " for n in order[at : at + size]] for at in range(0, len(texts), size)]
        encode = partial(self._model.encode, batch_size=size, show_progress_bar=False, convert_to_tensor=True)
        # Each batch gets one thread. Sums then have one order, whatever the number of cores.
        threads = 1 if self._on_gpu else torch.get_num_threads()
        with changing_lengths(), ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
            vectors = torch.cat(list(stack.enter_context(pool).map(encode, batches))).float().cpu()
        if not vectors.isfinite().all():
            raise UserError(f"--embedder {self._name} gives NaN or infinity. Use --device cpu, or another.")
        return torch.nn.functional.normalize(vectors).numpy()[np.argsort(order)]

    def is_as_version_1(self) -> bool:
        """That format ran no module after pooling, added no prompt, and knew only two pooling keys."""
        file = cached_file(self._source, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False)
        keys = read_json(Path(file)) if file else {}
        known = {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
        then = next((mode for mode, key in known.items() if keys.get(key)), "mean")
        now = [getattr(module, "pooling_mode", type(module).__name__) for module in self._model]
        is_prompted = self._model.prompts.get(self._model.default_prompt_name)
        return now in (["Transformer", then], ["Transformer", then, "Normalize"]) and not is_prompted
