"""Finding the assistant's words in a rendered chat, with any model's template."""

from typing import Any

from maskllm.data.documents import Broken, Document
from maskllm.data.fields import valid_text


def render_chat(tokenizer: Any, chat: Document) -> tuple[str, list[tuple[int, int]]]:
    """The text that the model sees, and the span of each answer with the token that ends its turn."""
    assert chat.messages is not None
    messages = chat.messages

    def render(count: int, invite: bool = False) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(
                    messages[:count], tools=chat.tools, tokenize=False, add_generation_prompt=invite
                )
            )
        except Exception as error:  # a template can raise anything
            raise Broken(f"the model's chat template refuses this chat ({error})") from error

    text = valid_text(render(len(messages)))
    answers = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before = render(index, invite=True) if index else ""
        through = text if index == len(messages) - 1 else render(index + 1)
        if index and through.startswith(before) and text.startswith(through):
            answers.append((len(before), len(through.rstrip())))
            continue
        # Some templates write a turn differently once another follows it, dropping its reasoning for one.
        words = message["content"].rpartition("</think>")[2].strip()
        after = max(_agreeing(before, text), answers[-1][1] if answers else 0)
        if words and (start := text.find(words, after)) >= 0:
            stop = start + len(words)
            marks = [mark for mark in tokenizer.get_added_vocab() if text.startswith(mark, stop)]
            answers.append((start, stop + max(map(len, marks), default=0)))
    if not answers:
        raise Broken("the model's chat template leaves out every answer of this chat")
    return text, answers


def _agreeing(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
