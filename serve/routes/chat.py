"""POST /v1/chat/completions"""

import inspect
from typing import Annotated, Any, Literal, Self

from fastapi import Request, Response
from pydantic import Field, field_validator, model_validator
from transformers import PreTrainedTokenizerBase

from serve.engines.base import Token
from serve.errors import ApiError
from serve.generation import TextDelta
from serve.model import ServedModel
from serve.routes.common import Body, CurrentCall, Items, Json, must_be
from serve.routes.openai import MAX_LOGPROBS, ReplyKind, SamplingBody, reply
from serve.text import BROKEN, Vocabulary

# These would not reach the template: they would replace it, or change how it is run.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str | list[TextPart], must_be("a string or a list of text parts")] = ""
    name: str | None = None
    # What SDKs leave in a reply that is sent back as history.
    annotations: list[Json] | None = None
    parsed: Any = None
    tool_calls: list[Json] | None = Field(None, max_length=0)

    def plain(self) -> Json:
        """As chat templates expect it."""
        content = self.content
        return self.model_dump(include={"name"}, exclude_none=True) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        }


class Conversation(Body):
    messages: Items[Message] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello"}]])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(
        {}, max_length=64, description="Variables for the chat template, such as `enable_thinking`."
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, given: Json) -> Json:
        if reserved := sorted(given.keys() & _RESERVED):
            raise ValueError(f"cannot set `{reserved[0]}`, which is not a variable of the template")
        return given


class ChatBody(Conversation, SamplingBody):
    max_tokens: int | None = Field(
        None, ge=1, description="Default: the model's, or the rest of the context."
    )
    max_completion_tokens: int | None = Field(None, ge=1, description="The same as `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Annotated[list[Json], Field(max_length=0), must_be("empty, except on the vLLM engine")] = Field([])
    tool_choice: Literal["none", "auto"] | None = Field(None, description="Others need the vLLM engine.")
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ. Send one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`")
        if not any(message.plain()["content"] for message in self.messages):
            raise ValueError("`messages` are all empty. Give one some `content`")
        return self


def _logprobs(vocabulary: Vocabulary, tokens: list[Token]) -> Json:
    def entry(id: int, logprob: float) -> Json:
        label = vocabulary.label(id)
        encoded = None if BROKEN in label else list(label.encode())
        return {"token": label, "logprob": logprob, "bytes": encoded}

    content = [entry(t.id, t.logprob) | {"top_logprobs": [entry(*other) for other in t.top]} for t in tokens]
    return {"content": content}


def rendered(model: ServedModel, chat: Conversation) -> str:
    if not model.tokenizer.chat_template:
        raise ApiError("This model has no chat template. Use /v1/completions.", param="messages")
    messages = [message.plain() for message in chat.messages]
    ending = chat.model_dump(include={"add_generation_prompt", "continue_final_message"})
    try:
        return str(
            model.tokenizer.apply_chat_template(
                messages, tokenize=False, **ending, **chat.chat_template_kwargs
            )
        )
    except Exception as error:  # a template can raise anything
        raise ApiError(f"`messages` do not fit the chat template: {error}", param="messages") from error


def _prompt(model: ServedModel, body: ChatBody) -> list[int]:
    model.check_characters(text := rendered(model, body), "messages")
    ids: list[int] = model.tokenizer.encode(text, add_special_tokens=False)  # templates write BOS
    model.check_ids(ids, "messages")
    return ids


async def chat_completions(body: ChatBody, call: CurrentCall, request: Request) -> Response:
    model = call.model
    body.check(model)
    prompt = await model.in_thread(len(await request.body()), lambda: _prompt(model, body))
    room = min(model.context, model.options.max_request_tokens // body.n) - len(prompt)
    max_tokens = (
        body.max_completion_tokens
        or body.max_tokens
        or max(1, min(room, model.defaults.get("max_new_tokens", room)))
    )
    begun: set[int] = set()

    def render(index: int, chunk: TextDelta) -> Json:
        message = {"content": chunk.text} | ({} if index in begun else {"role": "assistant"})
        begun.add(index)
        logprobs = _logprobs(model.vocabulary, chunk.tokens) if body.logprobs else None
        if body.stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": message | {"refusal": None}, "logprobs": logprobs}  # OpenAI's schema requires it

    sampling = body.sampling(model, max_tokens, body.top_logprobs if body.logprobs else None)
    kind: ReplyKind = "chat.completion.chunk" if body.stream else "chat.completion"
    return await reply(call, body, [prompt], sampling, kind, render)
