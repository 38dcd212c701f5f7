"""Reading the tokens that a model wrote."""

from collections.abc import Sequence
from typing import Any

from maskllm.inference.replies import Prompt, Reply
from maskllm.inference.turns import stop_tokens


class ReplyReader:
    def __init__(self, tokenizer: Any, settings: list[Any]) -> None:
        self._tokenizer, self.stops = tokenizer, stop_tokens(tokenizer, settings)

    def __call__(self, prompt: Prompt, ids: Sequence[int]) -> Reply:
        end = next((place for place, token in enumerate(ids) if token in self.stops), len(ids))
        return Reply(
            list(ids[:end]), self._tokenizer.decode(ids[:end], skip_special_tokens=True), end < len(ids)
        )
