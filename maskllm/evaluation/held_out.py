"""The prompts that a run holds out, with their labels."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from maskllm.config.decision import DecisionOptions
from maskllm.config.evaluate import EvalOptions
from maskllm.config.schema import Options
from maskllm.config.settled import Settled
from maskllm.data import Splits
from maskllm.errors import UserError
from maskllm.evaluation.grading import Grader
from maskllm.inference.prompts import asked, load_prompts, openings_of
from maskllm.inference.reading import ReplyReader
from maskllm.inference.replies import Prompt
from maskllm.model.loading import max_positions

# Prompts, and tokens in a reply, where only the gates apply. A GPU's time goes by the tokens alone.
GATES_ONLY = {"cpu": (8, 48), "cuda": (128, 128)}
OPEN_REPLY_TOKENS = 512  # for --scorer and --judge, which take replies of any length


class HeldOutPrompts(NamedTuple):
    prompts: list[Prompt]
    conversations: list[Hashable]
    reply_tokens: int


def held_out(
    splits: Splits, model: Any, tokenizer: Any, options: DecisionOptions, labels: bool
) -> HeldOutPrompts:
    """All of a task's examples, or else a few, and a few openings of running text.

    Without `labels`, the split's answers are the dense model's own samples.
    """
    grader, read = Grader(options), ReplyReader(tokenizer, [model.generation_config])
    few, tokens = GATES_ONLY.get(model.device.type, GATES_ONLY["cuda"])
    positions = max_positions(model.config) or 1 << 20
    examples = [each for each in splits.examples("test") if len(each.prompt) < positions]
    examples = examples[: options.max_prompts]
    texts = [tokenizer.decode(each.prompt, skip_special_tokens=True) for each in examples]
    prompts = [Prompt(text, ids=x.prompt, source=x.source) for x, text in zip(examples, texts, strict=True)]
    answers = [
        read(prompt, each.answer)._replace(stopped=True)
        for prompt, each in zip(prompts, examples, strict=True)
    ]
    comparable = grader.comparable(prompts, [None if answer.unreadable else answer for answer in answers])
    for n, answer in enumerate(answers):
        if labels and (comparable[n] or options.scorer):
            prompts[n] = prompts[n]._replace(answer=answer.text, calls=answer.calls)
    if options.scorer or options.judge:
        tokens = max([OPEN_REPLY_TOKENS, *(2 * len(each.answer) for each in examples)])
    elif 2 * sum(comparable) > len(examples):
        tokens = max(
            tokens, *(2 * len(x.answer) for x, used in zip(examples, comparable, strict=True) if used)
        )
    else:
        prompts = prompts[: options.max_prompts or few]
    conversations: list[Hashable] = [(each.source, each.conversation) for each in examples[: len(prompts)]]
    tokens = options.reply_tokens or min(tokens, positions // 2)
    openings = openings_of(splits.test, tokenizer, few, positions // 2)
    return HeldOutPrompts(prompts + openings, [*conversations, *range(len(openings))], tokens)


def run_prompts(config: Settled, splits: Splits, model: Any, tokenizer: Any) -> HeldOutPrompts:
    """Those of a run's test split, with their records where the decision reads them."""
    files = config.test_data or config.validation_data or config.data or config.prompts
    labels = bool(config.validation_data or (config.data and not config.answers_prompts))
    found = held_out(splits, model, tokenizer, config, labels)
    if files and any(x.has_end for x in found.prompts) and (config.scorer or not labels):
        return found._replace(prompts=with_records(found.prompts, files, config, tokenizer))
    return found


def with_records(
    prompts: Sequence[Prompt], files: Sequence[str], options: Options, tokenizer: Any
) -> list[Prompt]:
    """Tokens do not keep a record's fields and turns, so they are looked up in the `files` that gave them."""
    records: dict[tuple[int, ...], Prompt | None] = dict.fromkeys(tuple(prompt.ids) for prompt in prompts)
    with suppress(UserError):  # a token store has no records
        for each in load_prompts(options.section(EvalOptions, prompts=files, max_prompts=None)):
            for chat in (False, True) if tokenizer.chat_template else (False,):
                if (ids := tuple((found := asked(each, tokenizer, chat)).ids)) in records:
                    records[ids] = found
    return [
        (records[tuple(x.ids)] or x)._replace(source=x.source, answer=x.answer, calls=x.calls)
        for x in prompts
    ]
