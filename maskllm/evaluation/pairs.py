"""Each prompt with both models' replies, scored in the best way that the prompt allows."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from maskllm.config.decision import DecisionOptions
from maskllm.evaluation.grading import Grader, as_record
from maskllm.evaluation.judge import judgements
from maskllm.inference.replies import Prompt, Reply
from maskllm.io.digest import digest


@dataclass(frozen=True)
class Pair:
    prompt: Prompt
    conversation: Hashable
    dense: Reply
    sparse: Reply
    metric: str = ""  # empty where the replies cannot be scored
    scores: tuple[float, float] = (0, 0)  # of the dense reply and of the sparse one
    by_place: bool = False  # the judge chose whichever reply stood in one place
    judge_failed: bool = False
    blind: bool = False  # the judge found a tie, and also finds one between a reply and none

    @property
    def failed(self) -> bool:
        return bool(self.dense.error or self.sparse.error)

    @property
    def unknown(self) -> bool:
        """The answers differ, and there is no label to say which is right."""
        return self.metric == "same_answer" and not self.scores[1]

    def wrong_answers(self) -> tuple[str, str]:
        """What is wrong with the dense answer and with the sparse one, in words."""
        dense, sparse = self.scores
        if self.metric == "exact_match":
            return "not the expected answer" * (not dense), "not the expected answer" * (not sparse)
        if self.metric == "same_answer":
            return "", "not the dense answer" * self.unknown
        worse = "model-judged to be worse" if self.metric == "model_judged" else "scores lower"
        return worse * (dense < sparse), worse * (sparse < dense)


def request_of(prompt: Prompt) -> str:
    """Equal for prompts that ask the same."""
    return json.dumps(as_record(prompt._replace(content=_turns(prompt))), sort_keys=True, default=str)


def _turns(prompt: Prompt) -> list[dict[str, Any]]:
    content = prompt.content or prompt.text
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def with_shared_labels(prompts: Sequence[Prompt]) -> list[Prompt]:
    """A labelled copy of an unlabelled prompt is its label, and no further example."""
    requests = list(map(request_of, prompts))
    bare = {key for key, prompt in zip(requests, prompts, strict=True) if prompt.answer is None}
    labels = {
        key: x for key, x in zip(requests, prompts, strict=True) if x.answer is not None and key in bare
    }
    return [
        labels[key]._replace(source=prompt.source) if key in labels else prompt
        for key, prompt in zip(requests, prompts, strict=True)
        if prompt.answer is None or key not in labels
    ]


def conversations_of(prompts: Sequence[Prompt]) -> list[str]:
    """A chat that goes on from another of the prompts belongs to that one's conversation."""
    starts = []
    for prompt in prompts:
        keys = [""]
        for turn in _turns(prompt):
            keys.append(digest(keys[-1], json.dumps(turn, sort_keys=True, default=str)))
        starts.append(keys[1:])
    asked = {keys[-1] for keys in starts}
    return [next(key for key in keys if key in asked) for keys in starts]


def scored(pairs: Sequence[Pair], grader: Grader, options: DecisionOptions) -> list[Pair]:
    """By the task's own score; else by the judge; else, for a short answer, by agreement with dense."""
    prompts = [pair.prompt for pair in pairs]
    comparable = grader.comparable(prompts, [None if pair.failed else pair.dense for pair in pairs])
    found, open_questions = list(pairs), []
    for n, (pair, labelled) in enumerate(zip(pairs, grader.labelled(prompts), strict=True)):
        if pair.failed or not pair.prompt.has_end:
            continue
        if labelled:
            dense, sparse = (grader.score(pair.prompt, reply) or 0.0 for reply in (pair.dense, pair.sparse))
            found[n] = replace(pair, metric=grader.metric, scores=(dense, sparse))
        elif options.judge:
            found[n] = replace(pair, metric="model_judged", scores=(0.5, 0.5))
            same = (
                grader.same(pair.sparse, pair.dense)
                if comparable[n]
                else pair.sparse.shown == pair.dense.shown
            )
            open_questions += [n] * (not same)
        elif comparable[n]:
            found[n] = replace(pair, metric="same_answer", scores=(1, grader.same(pair.sparse, pair.dense)))
    cases = [(pairs[n].prompt, pairs[n].dense, pairs[n].sparse) for n in open_questions]
    for n, judged in zip(open_questions, judgements(options, cases) if cases else (), strict=True):
        if judged is None:  # leaving it out would leave the equal replies, and so flatter the sparse model
            found[n] = replace(pairs[n], metric="same_answer", scores=(1, 0), judge_failed=True)
        else:
            lead = judged.preference / 2
            scores = 0.5 - lead, 0.5 + lead
            found[n] = replace(found[n], scores=scores, by_place=judged.by_place, blind=judged.blind)
    return found
