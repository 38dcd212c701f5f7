"""The model being served: its engine, its tokenizer, and the limits on what may be asked of it."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import torch
from transformers import GenerationConfig, PreTrainedConfig

from maskllm import models
from maskllm.config.serve import DeploymentOptions
from maskllm.errors import UserError
from maskllm.evaluation import encode
from maskllm.kernels import kernel_name
from maskllm.packed import is_packed
from serve.engines import choose_engine
from serve.engines.base import Engine, Sampling
from serve.errors import ApiError
from serve.text import Vocabulary

if TYPE_CHECKING:
    from serve.engines.vllm_tools import ToolChat

DEFAULT_CONTEXT = 8192


def context_length(config: PreTrainedConfig, options: DeploymentOptions) -> int:
    limit = models.max_positions(config)
    if limit and options.max_context and options.max_context > limit:
        raise UserError(
            f"--max-context {options.max_context} is beyond the model's {limit} positions. Lower it."
        )
    return options.max_context or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def check_model(options: DeploymentOptions) -> PreTrainedConfig:
    """The refusals that need no weights."""
    choose_engine(options)
    config = models.load_config(options)
    context_length(config, options)
    heads = config.get_text_config().num_attention_heads if options.tensor_parallel > 1 else 1
    if heads % options.tensor_parallel:
        fitting = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"--tensor-parallel {options.tensor_parallel} does not divide the model's {heads} attention "
            f"heads. Use one of {fitting}."
        )
    return config


def _end_tokens(options: DeploymentOptions, *known: int | list[int] | None) -> frozenset[int]:
    """Chat models name the token that ends a turn in their generation config, which is optional."""
    with suppress(OSError):
        known += (GenerationConfig.from_pretrained(models.model_source(options.model)).eos_token_id,)
    return frozenset(id for ids in known for id in ([ids] if isinstance(ids, int) else ids or []))


class ServedModel:
    engine: Engine

    def __init__(self, options: DeploymentOptions) -> None:
        config = check_model(options)
        text_config = config.get_text_config()
        self.options, self.name = options, options.served_name or options.model
        self.context = context_length(config, options)
        self.window = min(self.context, models.window_length(config, None))
        self.tokenizer = models.load_tokenizer(options)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.vocabulary_size: int = text_config.vocab_size
        self.end_tokens = _end_tokens(
            options, self.tokenizer.eos_token_id, getattr(text_config, "eos_token_id", None)
        )
        self.tools: ToolChat | None = None
        stored = cast(torch.dtype | None, config.dtype) or torch.float32
        dtype = stored if options.dtype == "auto" else getattr(torch, options.dtype)
        device = self._start_vllm(dtype) if choose_engine(options) == "vllm" else self._start_transformers()
        kernel = kernel_name(device, dtype) if is_packed(config) else "dense, as the model is not packed"
        self.description = {
            "engine": self.engine.name,
            "device": device.type,
            "kernel": kernel,
            "max_model_len": self.context,
        }

    def _start_vllm(self, dtype: torch.dtype) -> torch.device:
        from serve.engines.vllm_engine import VllmEngine

        if parser := self.options.tool_parser:
            from serve.engines.vllm_tools import ToolChat, check_parser

            check_parser(parser)
        self.engine = engine = VllmEngine(self.options, self.context, dtype)
        if parser:
            self.tools = ToolChat(engine.llm, self.name, parser)
        return engine.device

    def _start_transformers(self) -> torch.device:
        from serve.engines.transformers_engine import TransformersEngine

        device, model = models.pick_device(self.options), models.load_model(self.options)
        torch.nn.Module.to(model, device)
        self.engine = TransformersEngine(model, self.options.max_running)
        return device

    async def warm_up(self) -> None:
        """A replica counts as ready only once its model has answered."""
        try:
            async for _ in self.engine.generate([0], Sampling(max_tokens=1, temperature=0)):
                pass
        except ApiError as error:
            raise UserError(f"{self.options.model} does not answer. {error}") from error

    async def encode(self, texts: Iterable[str | list[int]], param: str) -> list[list[int]]:
        """Texts as token ids, by the rule of `maskllm eval`. Lists of ids are only checked."""

        def work() -> list[list[int]]:
            encoded = [encode(self.tokenizer, text) if isinstance(text, str) else text for text in texts]
            self.check_ids((id for ids in encoded for id in ids), param)
            return encoded

        return await asyncio.to_thread(work)  # a long text would stall the other requests

    def check_ids(self, ids: Iterable[int], param: str) -> None:
        size = self.vocabulary_size
        if (bad := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise ApiError(
                f"`{param}` has the token id {bad}; this model's are 0 to {size - 1}.", param=param
            )

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"This server has no such model. Set `model` to {self.name!r}.", 404, "model")

    def check_fields(self, **given: object) -> None:
        """Refuse the fields that are in use and that this engine would ignore."""
        for name, value in given.items():
            if value and name in self.engine.lacks:
                raise ApiError(
                    f"The {self.engine.name} engine cannot honour `{name}`. Leave it out, or serve with the "
                    "other engine.",
                    param=name,
                )

    def check_texts(self, count: int, param: str) -> None:
        if count > (limit := self.options.max_texts):
            raise ApiError(
                f"`{param}` makes {count} texts, over the limit of {limit} (--max-texts). Split the request.",
                param=param,
            )

    def check_tokens(self, count: int, param: str) -> None:
        if count > (limit := self.options.max_request_tokens):
            raise ApiError(
                f"The request needs {count} tokens, over the limit of {limit} (--max-request-tokens). "
                "Split it.",
                param=param,
            )

    def check_room(self, prompts: list[list[int]], new_tokens: int, copies: int, param: str) -> None:
        """Refuse prompts that are empty, or that leave no room for `new_tokens`."""
        if not all(prompts):
            raise ApiError(f"`{param}` is empty. Give each prompt at least one token.", param=param)
        if (longest := max(map(len, prompts))) + new_tokens > self.context:
            raise ApiError(
                f"{longest} tokens of `{param}` and {new_tokens} new ones are over the context of "
                f"{self.context} (--max-context). Shorten the prompt, or ask for fewer tokens.",
                param=param,
            )
        self.check_tokens(copies * sum(len(prompt) + new_tokens for prompt in prompts), param)
