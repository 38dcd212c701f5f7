"""The model being served: its engine, its tokenizer, and the limits on what may be asked of it."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar, cast

import torch
from transformers import PreTrainedConfig

from maskllm.config.serve import USUAL_RUNNING, DeploymentOptions
from maskllm.errors import UserError
from maskllm.evaluation.tokens import encode
from maskllm.inference.engines import engine_for
from maskllm.inference.reading import ReplyReader
from maskllm.inference.turns import end_settings
from maskllm.kernels.sparse_linear.linear import kernel_name
from maskllm.model import loading
from maskllm.model.attention_sizes import common_heads
from maskllm.model.weight_format import weight_format
from maskllm.packed.spec import format_name, is_packed
from serve.engines.base import Engine, Sampling
from serve.errors import ApiError
from serve.text import Vocabulary
from serve.weights import source_of, weights_name

T = TypeVar("T")

# What `vllm serve` takes from a generation config.
_SAMPLING_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_SMALL_JOB, LARGE_JOB = 2048, 32_768  # characters, bytes or tokens


def _on_vllm(options: DeploymentOptions) -> bool:
    return engine_for(options, gpu=True) == "vllm"  # for a server, on a CPU too


def check_model(options: DeploymentOptions) -> PreTrainedConfig:
    """The checks that can be made without loading the weights."""
    for flag, given in (
        ("--tensor-parallel", options.tensor_parallel > 1),
        ("--tool-parser", options.tool_parser),
        ("--reasoning-parser", options.reasoning_parser),
        ("--vllm-args", options.vllm_args),
    ):
        if given and not _on_vllm(options):
            raise UserError(f"{flag} needs the vLLM engine. Use --engine vllm, or leave {flag} out.")
    config = loading.load_config(options)
    if (limit := loading.max_positions(config)) and (options.max_context or 0) > limit:
        raise UserError(f"--max-context is over the model's {limit} positions. Lower it.")
    heads = common_heads(config) if options.tensor_parallel > 1 else 1
    if heads % options.tensor_parallel:
        fitting = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"--tensor-parallel {options.tensor_parallel} does not divide the attention heads of the model's "
            f"layers. Use one of {fitting}."
        )
    return config


def _start_engine(options: DeploymentOptions, dtype: torch.dtype) -> Engine:
    if _on_vllm(options):
        from serve.engines.vllm_engine import VllmEngine

        return VllmEngine(options, dtype)
    from serve.engines.transformers_engine import TransformersEngine

    device, model = loading.pick_device(options), loading.load_model(options)
    torch.nn.Module.to(model, device)
    if device.type == "cpu":  # the weights are mapped from files, which could be written over
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return TransformersEngine(model, options.max_running or USUAL_RUNNING, options.max_context)


class ServedModel:
    def __init__(self, options: DeploymentOptions, weights: str) -> None:
        """`weights` names those that the deployment began with. No others are served."""
        self.name, self.weights = options.served_name or options.model, weights
        self.options = options = replace(options, model=source_of(options, weights), served_name=self.name)
        config = check_model(options)
        self.tokenizer = loading.load_tokenizer(options)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.vocabulary_size: int = config.get_text_config().vocab_size
        read = ReplyReader(self.tokenizer, settings := end_settings(options))  # so replies end as in `eval`
        self.end_tokens, self.end_words = frozenset(read.stops), read.end_words
        stated = {name: getattr(settings[0], name, None) for name in _SAMPLING_DEFAULTS}
        self.defaults = {name: value for name, value in stated.items() if value is not None}
        self._large_jobs = ThreadPoolExecutor(1, "large-jobs")
        stored = cast(torch.dtype | None, config.dtype) or torch.float32
        dtype = stored if options.dtype == "auto" else getattr(torch, options.dtype)
        self.engine = _start_engine(options, dtype)
        if weights_name(options) != weights:
            self.engine.close()
            raise UserError(
                f"{options.model} was replaced while it was being loaded. Start the server again."
            )
        self.context = self.engine.context
        self.window = min(self.context, loading.window_length(config, None))
        kernel = "dense, as the model is not packed"
        if is_packed(config):
            kernel = kernel_name(self.engine.device, dtype, weight_format(format_name(config)))
        self.description = {
            "engine": self.engine.name,
            "device": self.engine.device.type,
            "kernel": kernel,
            "system_fingerprint": weights,
            "max_model_len": self.context,
            "chat": bool(self.tokenizer.chat_template),
        }

    async def warm_up(self) -> None:
        """A replica counts as ready only once its model has answered."""
        try:
            async for _ in self.engine.generate([0], Sampling(max_tokens=1, temperature=0)):
                pass
        except ApiError as error:
            raise UserError(f"{self.options.model} does not answer. {error}") from error

    async def in_thread(self, size: int, work: Callable[[], T]) -> T:
        """Do work on text off the event loop, unless a thread would cost more than the work.

        Large jobs take turns on one thread, so they cannot hold up small ones or add up their memory.
        """
        if size <= _SMALL_JOB:
            return work()
        pool = self._large_jobs if size > LARGE_JOB else None
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def encode(self, texts: Sequence[str | list[int]], param: str) -> list[list[int]]:
        """Texts as token ids, by the rule of `maskllm eval`. Lists of ids are only checked."""

        def work() -> list[list[int]]:
            encoded = [encode(self.tokenizer, text) if isinstance(text, str) else text for text in texts]
            self.check_ids((pick(ids) for ids in encoded if ids for pick in (min, max)), param)
            return encoded

        return await self.in_thread(sum(map(len, texts)), work)

    async def encode_prompts(self, prompts: Sequence[str | list[int]], param: str) -> list[list[int]]:
        for prompt in prompts:
            if isinstance(prompt, str):
                self.check_characters(prompt, param)
        return await self.encode(prompts, param)

    async def pieces(self, texts: list[list[int]]) -> list[list[str]]:
        return await self.in_thread(sum(map(len, texts)), lambda: list(map(self.vocabulary.pieces, texts)))

    def check_characters(self, prompt: str, param: str) -> None:
        """Refuse, without tokenising it, a prompt that even the longest tokens could not fit in."""
        if len(prompt) > self.context * self.vocabulary.longest_token:
            raise ApiError(
                f"{len(prompt)} characters of `{param}` cannot fit in the context of {self.context} tokens "
                "(--max-context). Shorten the prompt.",
                param=param,
            )

    def check_ids(self, ids: Iterable[int], param: str) -> None:
        size = self.vocabulary_size
        if (bad := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise ApiError(f"`{param}` has the token id {bad}. Use 0 to {size - 1}.", param=param)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"This server has no such model. Set `model` to {self.name!r}.", 404, "model")

    def check_limits(self, param: str, texts: int = 0, tokens: int = 0) -> None:
        for count, limit, what in (
            (texts, self.options.max_texts, "texts (--max-texts)"),
            (tokens, self.options.max_request_tokens, "tokens (--max-request-tokens)"),
        ):
            if count > limit:
                raise ApiError(f"`{param}` needs {count} of at most {limit} {what}. Split it.", param=param)

    def rooms(self, prompts: list[list[int]], wanted: int, copies: int, param: str) -> list[int]:
        """How many of the `wanted` tokens fit after each prompt. Refuses one that is empty or too long."""
        if not all(prompts):
            raise ApiError(f"`{param}` is empty. Give each prompt at least one token.", param=param)
        if (longest := max(map(len, prompts))) + min(wanted, 1) > self.context:
            raise ApiError(
                f"{longest} tokens of `{param}` leave no room in the context of {self.context} "
                "(--max-context). Shorten the prompt.",
                param=param,
            )
        rooms = [min(wanted, self.context - len(prompt)) for prompt in prompts]
        self.check_limits(param, tokens=copies * (sum(map(len, prompts)) + sum(rooms)))
        return rooms
