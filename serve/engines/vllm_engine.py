"""The vLLM engine: `AsyncLLM`, with continuous batching and tensor parallelism."""

import dataclasses
import os
import re
import tempfile
import uuid
from argparse import ArgumentError, Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any, cast

import torch
import yaml
from vllm import AsyncEngineArgs, SamplingParams
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from maskllm.config.file import suggestion
from maskllm.config.serve import DeploymentOptions
from maskllm.errors import UserError
from maskllm.inference.vllm_settings import server_graphs, vllm_arguments
from serve.engines.base import Sampling, Step, Token
from serve.errors import ApiError, engine_down

_AS_MUCH_AS_FITS = -1
# Given such an argument, the CUDA graphs are the user's or vLLM's to choose.
_SHAPING_GRAPHS = re.compile("compilation_config|cudagraph|performance_mode|^spec")
# The first unindented line of the traceback that follows "EngineCore (or WorkerProc) failed to start."
_LOGGED_CAUSE = re.compile(r"failed to start\.$[\s\S]*?ERROR [^\]\n]*\] ([\w.]+(?:: .*)?)$", re.MULTILINE)


def _parsed(given: dict[str, Any]) -> Namespace:
    """What `vllm serve --config` makes of these keys. The others have its defaults."""
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in given.keys() - known:
        raise UserError(f"--vllm-args: vLLM has no engine argument {name}.{suggestion(name, known)}")
    parser = make_arg_parser(FlexibleArgumentParser(exit_on_error=False))
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({name.replace("_", "-"): value for name, value in given.items()}, file)
        words = parser.load_config_file(file.name)
    try:
        parsed, left = parser.parse_known_args(words)
    except ArgumentError as error:
        raise UserError(f"--vllm-args: {' '.join(str(error).split())}") from error
    for word in filter(None, [parsed.model_tag, *left]):
        raise UserError(f"--vllm-args: vLLM does not take {word} in `{' '.join(words)}`. Check its type.")
    return cast(Namespace, parsed)


def _engine_args(options: DeploymentOptions, dtype: torch.dtype) -> Namespace:
    for flag, parser, parsers in (
        ("--tool-parser", options.tool_parser, ToolParserManager.list_registered()),
        ("--reasoning-parser", options.reasoning_parser, ReasoningParserManager.list_registered()),
    ):
        if parser and parser not in parsers:
            raise UserError(f"vLLM has no {flag} {parser}. Use one of {', '.join(parsers)}.")
    on_cpu = current_platform.is_cpu()
    if options.device != "auto" and on_cpu != (options.device == "cpu"):
        raise UserError(f"This vLLM build cannot use --device {options.device}. Use --engine transformers.")
    arguments: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "max_num_seqs": options.max_running,
        "generation_config": "auto",
        "served_model_name": [options.served_name],
        "reasoning_parser": options.reasoning_parser or "",
        "renderer_num_workers": 2,
    }
    if on_cpu:
        if options.tensor_parallel == 1 and os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            # Only binding needs a worker process, and the engine would spin on a core while it waits for one.
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // options.tensor_parallel))
    parsed = _parsed(given := options.engine_arguments())
    arguments |= {name: getattr(parsed, name) for name in given}
    if not any(map(_SHAPING_GRAPHS.search, given)):
        arguments["compilation_config"] = server_graphs(options.max_running)
    context = options.max_context or _AS_MUCH_AS_FITS
    vars(parsed).update(vllm_arguments(options, context, on_cpu, **arguments))
    return parsed


def _worker_error() -> str | None:
    """vLLM's workers only print why they failed. Ray keeps what they print in this process's log files."""
    for log in (Path("/proc/self/fd/1"), Path("/proc/self/fd/2")):
        if log.is_file() and (found := _LOGGED_CAUSE.search(log.read_text(errors="replace"))):
            return found[1]
    return None


def _token(id: int, logprobs: dict[int, Any] | None, count: int | None) -> Token:
    if logprobs is None:
        return Token(id)
    ranked = sorted(((i, entry.logprob) for i, entry in logprobs.items()), key=lambda pair: -pair[1])
    return Token.scored(id, logprobs[id].logprob, ranked[: count or 0])


class VllmEngine:
    name = "vllm"

    def __init__(self, options: DeploymentOptions, dtype: torch.dtype) -> None:
        try:
            self.arguments = _engine_args(options, dtype)
            settings = AsyncEngineArgs.from_cli_args(self.arguments)
            # Only as a server does vLLM choose its batch sizes by the GPU.
            self.llm = AsyncLLM.from_engine_args(settings, usage_context=UsageContext.OPENAI_API_SERVER)
        except UserError:
            raise
        except Exception as error:  # vLLM raises many types, bare assertions among them
            cause = _worker_error() or " ".join(f"{type(error).__name__}: {error}".split())
            raise UserError(
                f"vLLM did not start. {cause.rstrip('.')}. Fix that, or use --engine transformers."
            ) from error
        self.device = torch.device(current_platform.device_type)
        self.context: int = self.llm.model_config.max_model_len
        self.max_running: int = self.llm.vllm_config.scheduler_config.max_num_seqs

    def generate(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Step]:
        return self._run(prompt, sampling) if sampling.max_tokens else self._score(prompt, sampling)

    async def _score(self, prompt: list[int], sampling: Sampling) -> AsyncGenerator[Step]:
        """vLLM always generates, and so refuses a full context. Have it write the prompt's last token."""
        last = dataclasses.replace(sampling, max_tokens=1, temperature=0.0)
        steps = [step async for step in self._run(prompt[:-1], last, only=prompt[-1:])] if prompt[:-1] else []
        yield Step([], [token for step in steps for token in step.prompt + step.tokens])

    async def _run(
        self, prompt: list[int], sampling: Sampling, only: list[int] | None = None
    ) -> AsyncGenerator[Step]:
        count = sampling.logprobs
        try:
            params = SamplingParams(
                max_tokens=sampling.max_tokens,
                stop_token_ids=sorted(sampling.stop_ids),
                ignore_eos=True,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                seed=sampling.seed,
                allowed_token_ids=only,
                logprobs=count,
                prompt_logprobs=count if sampling.score_prompt else None,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            stream = self.llm.generate({"prompt_token_ids": prompt}, params, uuid.uuid4().hex)
            async with aclosing(stream) as outputs:
                async for output in outputs:
                    new = output.outputs[0]
                    if new.finish_reason == "abort":
                        raise engine_down()
                    if new.finish_reason == "error":
                        raise ApiError("vLLM could not finish the request.", 422)
                    logprobs = new.logprobs or [None] * len(new.token_ids)
                    scores = zip(prompt[1:], (output.prompt_logprobs or [])[1:], strict=False)
                    yield Step(
                        [_token(i, entry, count) for i, entry in zip(new.token_ids, logprobs, strict=True)],
                        [_token(i, entry, count) for i, entry in scores],
                    )
        except EngineDeadError as error:
            raise engine_down() from error
        except (VLLMValidationError, ValueError, EngineGenerateError) as error:  # the engine still lives
            raise ApiError(f"vLLM refused the request: {str(error) or error.__cause__}") from error

    def sequences(self) -> int:
        return int(self.llm.get_num_unfinished_requests())

    def alive(self) -> bool:
        return not self.llm.errored

    def close(self) -> None:
        self.llm.shutdown()
