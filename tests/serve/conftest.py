import importlib.util
from contextlib import ExitStack

import pytest
import transformers

from support.serving import SMALL_CACHE, save_export, serving, with_shadows

LIMITS = ("--max-running", 8, "--max-queue", 4, "--max-texts", 16, "--max-request-tokens", 40_000)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return save_export(tmp_path_factory.mktemp("hf"), "hf")


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    return save_export(tmp_path_factory.mktemp("packed"), "packed")


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """A packed export with other weights."""
    return save_export(tmp_path_factory.mktemp("other"), "packed", seed=1)


@pytest.fixture(scope="session")
def stock(plain):
    """The oracle: stock transformers on the `hf` export."""
    model = transformers.AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    model.generation_config.update(do_sample=False, temperature=None, max_new_tokens=None)
    return model


@pytest.fixture(scope="session", params=["transformers", "vllm"])
def engine(request):
    if request.param == "vllm" and not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    return request.param


@pytest.fixture(scope="session")
def working_folder(tmp_path_factory):
    return with_shadows(tmp_path_factory.mktemp("work"), "serve", "ray_jobs", "maskllm")


@pytest.fixture(scope="session")
def started_server(engine, packed, working_folder):
    """Gives the engine's shared server, and starts one only if none is running."""
    flags = ["--engine", engine, "--device", "cpu", "--max-body-bytes", 200_000, *LIMITS]
    flags += ["--tool-parser", "hermes", "--vllm-args", SMALL_CACHE] * (engine == "vllm")
    servers = []
    with ExitStack() as stack:

        def current():
            if not servers or servers[-1].process.poll() is not None:
                servers.append(stack.enter_context(serving(packed, *flags, cwd=working_folder)))
            return servers[-1]

        current()  # here, so that a failure to start is met once
        yield current


@pytest.fixture
def server(started_server):
    return started_server()
