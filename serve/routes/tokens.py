"""POST /tokenize and /detokenize, in vLLM's protocol."""

from typing import Self

from pydantic import model_validator

from serve.routes.chat import Conversation, Message, rendered
from serve.routes.common import Body, CurrentCall, Items, Json


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] = []  # noqa: RUF012
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_text(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("Send either `prompt` or `messages`")
        return self


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]


async def tokenize(body: TokenizeBody, call: CurrentCall) -> Json:
    model = call.model

    def work() -> Json:
        text = rendered(model, body) if body.prompt is None else body.prompt
        special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        ids = model.tokenizer.encode(text, add_special_tokens=special)
        names = model.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": model.context, "tokens": ids, "token_strs": names}

    return await model.in_thread(len(body.model_dump_json()), work)


async def detokenize(body: DetokenizeBody, call: CurrentCall) -> Json:
    model = call.model
    model.check_ids(body.tokens, "tokens")
    return {"prompt": await model.in_thread(len(body.tokens), lambda: model.vocabulary.decode(body.tokens))}
