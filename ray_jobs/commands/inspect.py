"""`maskllm inspect`"""

from maskllm.config import Config
from maskllm.inspection import inspect
from ray_jobs.commands import Result


def main(config: Config) -> Result:
    description = inspect(config)
    return Result(description.data(), description.text())
