"""The task's own score of a reply, and which prompts have answers that can be compared at all."""

import json
import math
import re
import runpy
from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any

from maskllm.config.decision import DecisionOptions
from maskllm.errors import UserError
from maskllm.inference.checks import is_answer, json_value
from maskllm.inference.replies import Prompt, Reply

SHORT_WORDS, SHORT_BYTES = 8, 80  # a longer text can be right in many wordings
FEW_ODD = 0.1  # of a source's prompts
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)([^\n]+)\Z")  # on the last line: elsewhere it is a heading
_BOXED = "\\boxed{"
_NUMBER = re.compile(r"\\?\$?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\.?")


def label_of(prompt: Prompt) -> Reply | None:
    """The expected answer, as the reply that would be right."""
    return None if prompt.answer is None else Reply([], prompt.answer, True, prompt.calls)


def as_record(prompt: Prompt) -> dict[str, Any]:
    """The request alone, as `--prompts` reads it."""
    if isinstance(prompt.content, str):
        return {"prompt": prompt.content or prompt.text}
    extras = {"tools": prompt.tools, "chat_template_kwargs": prompt.template_options}
    return {"messages": prompt.content} | {name: value for name, value in extras.items() if value}


def as_lines(prompts: Sequence[Prompt]) -> bytes:
    lines = (json.dumps(as_record(prompt), ensure_ascii=False) + "\n" for prompt in prompts)
    return "".join(lines).encode(errors="backslashreplace")


class Grader:
    def __init__(self, options: DecisionOptions) -> None:
        self.metric = "score" if options.scorer else "exact_match"
        self._pattern = re.compile(options.answer) if options.answer else None
        self._scorer = _load_scorer(options.scorer) if options.scorer else None

    def score(self, prompt: Prompt, reply: Reply) -> float | None:
        """From 0 to 1. None where there is nothing to score the reply by."""
        if self._scorer:
            return _scored(self._scorer, prompt, reply)
        return None if (label := label_of(prompt)) is None else float(self.same(reply, label))

    def same(self, reply: Reply, expected: Reply) -> bool:
        if (ours := self.picked(reply.text)) is None and self._pattern and not expected.calls:
            return False
        answer = self.picked(expected.text) or expected.text
        if ours is not None and (number := _NUMBER.fullmatch(ours)) and (other := _NUMBER.fullmatch(answer)):
            ours = (
                answer if Decimal(number[1].replace(",", "")) == Decimal(other[1].replace(",", "")) else ours
            )
        return is_answer(reply if ours is None else reply._replace(text=ours), answer, expected.calls)

    def picked(self, text: str) -> str | None:
        """The part of a text that --answer, `####` or `\\boxed{}` marks as its answer."""
        if self._pattern:
            found = [match[match.lastindex or 0] for match in self._pattern.finditer(text) if match[0]]
            return found[-1].strip() if found else None
        if (start := text.rfind(_BOXED)) >= 0:
            rest, depth = text[start + len(_BOXED) :], 0
            for place, character in enumerate(rest):
                if (depth := depth + (character == "{") - (character == "}")) < 0:
                    return rest[:place].strip()
        return marked[1].strip() if (marked := _AFTER_HASHES.search(text.rstrip())) else None

    def comparable(self, prompts: Sequence[Prompt], answers: Sequence[Reply | None]) -> list[bool]:
        """Whether a reply that differs from each answer is another answer, and not just another wording.

        A short text counts only in a source whose answers mostly do, since free text is short at times too.
        Where nearly all do, the few long ones count as well: leaving them out would drop the hard cases.
        """
        marked = [bool(each and self._is_marked(each)) for each in answers]
        short = [
            bool(each and self._is_short(prompt, each)) for prompt, each in zip(prompts, answers, strict=True)
        ]
        by_source = defaultdict(list)
        for n, prompt in enumerate(prompts):
            if answers[n]:
                by_source[prompt.source].append(marked[n] or short[n])
        shares = defaultdict(float, {source: fmean(flags) for source, flags in by_source.items()})
        return [
            marked[n] or bool(answers[n] and shares[prompt.source] > (0.5 if short[n] else 1 - FEW_ODD))
            for n, prompt in enumerate(prompts)
        ]

    def labelled(self, prompts: Sequence[Prompt]) -> list[bool]:
        """Which prompts the task's own score applies to."""
        if self._scorer:
            return [prompt.has_end for prompt in prompts]
        return self.comparable(prompts, list(map(label_of, prompts)))

    def _is_marked(self, answer: Reply) -> bool:
        return bool(answer.calls or self.picked(answer.text) or json_value(answer.text) is not None)

    def _is_short(self, prompt: Prompt, answer: Reply) -> bool:
        if self._pattern and prompt.answer is None:  # a dense reply in which --answer finds nothing
            return False
        words, size = len(answer.text.split()), len(answer.text.encode(errors="replace"))
        return prompt.has_end and answer.stopped and 0 < words <= SHORT_WORDS and size <= SHORT_BYTES


def _load_scorer(name: str) -> Callable[[dict[str, Any], str], Any]:
    file, _, function = name.rpartition(":")
    try:
        scorer = runpy.run_path(file).get(function)
    except Exception as error:  # the user's code can raise anything
        raise UserError(
            f"--scorer cannot load {file} ({type(error).__name__}: {error}). Repair it."
        ) from error
    if not callable(scorer):
        raise UserError(f"{file} has no function {function}. Give --scorer one of (record, reply).")
    return scorer  # type: ignore[no-any-return]


def _scored(scorer: Callable[[dict[str, Any], str], Any], prompt: Prompt, reply: Reply) -> float:
    raw = prompt.record and prompt.record.raw
    record = {"prompt": prompt.text, "answer": prompt.answer} | (raw or {})
    try:
        score = float(scorer(record, reply.shown if reply.calls else reply.text))
    except Exception as error:
        raise UserError(
            f"--scorer failed on a record with the fields {', '.join(map(str, record))} "
            f"({type(error).__name__}: {error}). It must return a number for any reply."
        ) from error
    if math.isnan(score) or not 0 <= score <= 1:
        raise UserError(f"--scorer returned {score}. Scale its result to lie from 0 to 1.")
    return score
