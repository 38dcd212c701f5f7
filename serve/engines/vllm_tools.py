"""Chats with tools. vLLM's own chat handler runs them, since it knows how each model writes a call."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from jinja2 import TemplateError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tool_parsers import ToolParserManager

from maskllm.errors import UserError
from serve.engines.vllm_engine import api_errors
from serve.errors import ApiError, engine_down


def check_parser(parser: str) -> None:
    known = ToolParserManager.list_registered()
    if parser not in known:
        raise UserError(f"vLLM has no --tool-parser {parser}. Use one of {', '.join(known)}.")


class ToolChat:
    def __init__(self, llm: Any, name: str, parser: str) -> None:
        self._llm = llm
        settings = {
            "request_logger": None,
            "chat_template": None,
            "chat_template_content_format": "auto",
            "enable_auto_tools": True,
            "tool_parser": parser,
        }
        self._handler = OpenAIServingChat(
            llm,
            OpenAIServingModels(llm, [BaseModelPath(name=name, model_path=llm.model_config.model)]),
            "assistant",
            online_renderer=OnlineRenderer(llm.model_config, llm.renderer, **settings),
            **settings,
        )

    async def replies(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """The reply, or the chunks of a streamed one, in OpenAI's shape."""
        with api_errors():
            try:
                result = await self._handler.create_chat_completion(ChatCompletionRequest(**body))
            except (TemplateError, TypeError) as error:
                raise ApiError(f"The model's chat template refused the messages: {error}") from error
        if not isinstance(result, AsyncGenerator):
            yield self._checked(json.loads(result.model_dump_json()))  # which writes NaN as null
            return
        async with aclosing(result) as events:
            async for event in events:
                if (data := event.removeprefix("data:").strip()) != "[DONE]":
                    yield self._checked(json.loads(data))

    def _checked(self, reply: dict[str, Any]) -> dict[str, Any]:
        if "error" not in reply:
            return reply
        raise engine_down() if self._llm.errored else ApiError(reply["error"]["message"])
