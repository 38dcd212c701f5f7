"""The engines that run the model. Each is imported only when it is chosen."""

import importlib.util

from maskllm.config.serve import DeploymentOptions
from maskllm.errors import UserError


def choose_engine(options: DeploymentOptions) -> str:
    """The engine's name on this machine. Refuses options that the engine would ignore."""
    installed = importlib.util.find_spec("vllm") is not None
    if options.engine == "vllm" and not installed:
        raise UserError("vLLM is not installed. Install it, or use --engine transformers.")
    if installed and options.engine != "transformers":
        return "vllm"
    for flag, given in (
        ("--tensor-parallel", options.tensor_parallel > 1),
        ("--tool-parser", options.tool_parser),
        ("--reasoning-parser", options.reasoning_parser),
        ("--vllm-args", options.vllm_args),
    ):
        if given:
            raise UserError(f"{flag} needs the vLLM engine. Use --engine vllm, or leave {flag} out.")
    return "transformers"
