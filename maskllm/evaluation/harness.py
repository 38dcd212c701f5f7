"""Tasks of lm-evaluation-harness, which that library runs on a model that is already in memory."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maskllm.config.file import suggestion
from maskllm.errors import UserError
from maskllm.evaluation.figures import Figures
from maskllm.evaluation.uncertainty import Z
from maskllm.model.attention import changing_lengths

BATCH_SIZE = 8
BOOTSTRAP_SAMPLES = 1000


class Harness:
    """Loads the tasks once, so that a bad name or missing data is found before any model is scored."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise UserError("--harness needs lm-evaluation-harness. Run `pip install lm-eval`.") from error
        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of every model that is in memory
        named = [name for name in names if not Path(name).is_file()]
        self.manager: Any = TaskManager(include_defaults=bool(named))  # indexing its tasks takes seconds
        for name in set(named) - set(self.manager.all_tasks):
            near = suggestion(name, self.manager.all_tasks)
            raise UserError(f"--harness {name} is no task of the harness and no YAML file.{near}")
        try:
            loaded = self.manager.load(list(names))
        except Exception as error:  # a task's data set and its own code can raise anything
            raise UserError(f"The harness cannot load {' '.join(names)}: {error}. Check the task.") from error
        for name, task in loaded["tasks"].items():
            if task.config.unsafe_code:
                raise UserError(f"--harness {name} runs code that the model writes. Run it with `lm_eval`.")
        members = {name for names in loaded["group_map"].values() for name in names}
        self.tasks = {
            name: each for name, each in (loaded["groups"] | loaded["tasks"]).items() if name not in members
        }
        # A group with figures of its own stands for its members, of which MMLU has 57.
        scored = [name for name, group in loaded["groups"].items() if group.aggregate_metric_list]
        self.summarised = {member for name in scored for member in loaded["group_map"][name]}
        self.limit = limit

    def run(self, model: Any, tokenizer: Any) -> Figures:
        """Each figure and its interval, named `task/metric`, with `/filter` if the task has filters."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with changing_lengths():
            found = simple_evaluate(
                model=HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=BATCH_SIZE),
                tasks=list(self.tasks.values()),
                task_manager=self.manager,
                limit=self.limit,
                bootstrap_iters=BOOTSTRAP_SAMPLES,
                log_samples=False,
            )["results"]
        figures = Figures()
        for task, results in found.items():
            if task in self.summarised:
                continue
            for key, value in results.items():
                metric, _, filter = key.partition(",")
                if filter and not metric.endswith("_stderr") and isinstance(value, int | float):
                    name = f"{task}/{metric}/{filter}".removesuffix("/none")
                    figures.values[name] = float(value)
                    if isinstance(error := results.get(f"{metric}_stderr,{filter}"), int | float):
                        figures.intervals[name] = (value - Z * error, value + Z * error)
        return figures
