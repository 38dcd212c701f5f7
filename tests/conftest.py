import os
import runpy
import sys
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent
# Last on the path, so that tests/maskllm and its like never shadow the packages that they mirror.
sys.path.append(str(TESTS))
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers have the other cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

STARTUP = TESTS / "support" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))
runpy.run_path(str(STARTUP / "sitecustomize.py"))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes seconds by itself, so `make check` leaves it out")


def pytest_itemcollected(item):
    if not {"cluster", "s3", "shared", "started_server"}.isdisjoint(item.fixturenames):
        item.add_marker(pytest.mark.slow)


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


@pytest.fixture(autouse=True)
def no_rank_is_left():
    """With one of these, a later test's Trainer would look for a process group."""
    before = set(os.environ)
    yield
    assert not {"LOCAL_RANK", "RANK", "WORLD_SIZE"} & (os.environ.keys() - before)


@pytest.fixture(scope="module", autouse=True)
def short_claims(request):
    """Each claim of a folder waits for a rival that began in the same instant. Only test_lease has any."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_lease.py":
            patch.setattr("maskllm.io.lease._SETTLE_SECONDS", 0)
        yield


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


@pytest.fixture(scope="session")
def trained_llama(tmp_path_factory, tokenizer):
    """It knows `text_file`, so pruning harms it, and learning from the dense model can mend that."""
    from support.learning import trained_model

    folder = tmp_path_factory.mktemp("trained-llama")
    trained_model(400).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def s3_environment():
    from support.s3 import s3_server

    with s3_server() as environment:
        yield environment


@pytest.fixture(scope="module")
def s3(s3_environment):
    """An empty bucket, with its credentials in the environment."""
    from maskllm.io.storage import Location
    from support.s3 import BUCKET

    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_environment.items():
            patch.setenv(name, value)
        bucket = Location(f"s3://{BUCKET}")
        for child in bucket.children():
            child.delete()
        assert not bucket.size()
        yield bucket
