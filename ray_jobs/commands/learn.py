"""`maskllm learn`: as `run`, but it makes no SparseGPT pass for comparison's sake alone."""

from maskllm.config import Config
from ray_jobs.commands import Result, run


def main(config: Config) -> Result:
    return run.main(config, "learn")
