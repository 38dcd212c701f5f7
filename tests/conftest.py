import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent
# Last on the path, so that tests/maskllm and its like never shadow the packages that they mirror.
sys.path.append(str(TESTS))
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture(scope="session")
def shared():
    """Outside data, which is not part of the project: `data/` and `kuberay-crds/`."""
    folder = Path(os.environ.get("MASKLLM_TEST_DATA", TESTS.parent.parent / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("needs outside data: set MASKLLM_TEST_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    from support.models import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from support.models import english

    path = tmp_path_factory.mktemp("text") / "english.txt"
    path.write_text(english(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="module")
def s3():
    """An empty bucket, with its credentials in the environment."""
    from maskllm.io.storage import Location
    from support.s3 import BUCKET, s3_server

    with s3_server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield Location(f"s3://{BUCKET}")
