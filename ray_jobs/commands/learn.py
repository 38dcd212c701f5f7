"""`maskllm learn`: as `run`, but it makes no SparseGPT pass for comparison's sake alone."""

from maskllm.config import Config
from ray_jobs import pipeline
from ray_jobs.commands import Result
from ray_jobs.commands.run import command_line, summary


def main(config: Config) -> Result:
    return summary(pipeline.run(config, command_line("learn", config), with_sparsegpt=False), config.out)
