"""The validation split as a task, for picking the best mask and for judging a round."""

from dataclasses import replace

from maskllm.data import Splits
from maskllm.evaluation.grading import Grader
from maskllm.evaluation.held_out import held_out, run_prompts
from maskllm.inference.reading import ReplyReader
from maskllm.inference.turns import end_settings
from maskllm.learning.identity import JUDGING
from maskllm.learning.record.answers import WrittenTask
from maskllm.pipeline.inputs import Run, RunInputs

PROMPTS_A_WINDOW = 8  # of --eval-windows


def on_validation(inputs: RunInputs) -> tuple[Run, Splits]:
    """With the validation split in the place of the test split, which is then out of reach."""
    run, splits = inputs.run, inputs.splits
    parts = {"train": splits.stretches["train"], "test": splits.stretches["validation"]}
    return (
        replace(run, config=replace(run.config, test_data=())),
        replace(splits, test=splits.validation, stretches=parts),
    )


def written_task(inputs: RunInputs) -> WrittenTask | None:
    """For worked answers, --answer and --scorer. A whole answer is checked without writing it."""
    run, splits = on_validation(inputs)
    config, model, tokenizer = run.config, run.loaded.model, run.loaded.tokenizer
    if splits.test.traits.prompted or not (examples := splits.examples("test")):
        return None
    config, grader = replace(config, max_prompts=PROMPTS_A_WINDOW * config.eval_windows), Grader(config)
    if config.scorer:
        prompts, _, limit = run_prompts(config, splits, model, tokenizer)
    else:  # where the run has no labels, these are the dense model's answers
        prompts = held_out(splits, model, tokenizer, config, labels=True).prompts
        limit = config.reply_tokens or max(len(each.answer) for each in examples[: config.max_prompts])
    judged = [prompt for prompt, used in zip(prompts, grader.labelled(prompts), strict=True) if used]
    worked = [config.scorer or config.answer or grader.picked(each.answer or "") for each in judged]
    if 2 * sum(map(bool, worked)) <= len(prompts):
        return None
    read = ReplyReader(tokenizer, end_settings(config))

    def score(number: int, ids: list[int]) -> float:
        return grader.score(judged[number], read(judged[number], ids)) or 0

    return WrittenTask([each.ids for each in judged], limit, score, run.identity[JUDGING])
