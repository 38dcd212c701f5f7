import codecs
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskllm.config import Config
from maskllm.config.file import config_text, parse_config, read_config
from maskllm.errors import UserError

CLEAN = "model: modèle\npattern: 2:4\nlearning_rate: 1e-4\nsteps: 2_000\nscale: [100, 500]\nhard: no\n"
VALUES = {
    "model": "modèle",
    "pattern": "2:4",
    "learning_rate": 1e-4,
    "steps": 2000,
    "scale": (100, 500),
    "hard": False,
}
SAVED = {
    "clean": CLEAN.encode(),
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF and blank lines": CLEAN.replace("\n", "\r\n\r\n").encode(),
    "other case and dashes": CLEAN.replace("learning_rate", "Learning-Rate")
    .replace(": no", ": FALSE")
    .encode(),
    "tabs": CLEAN.replace(": ", ":\t").replace("\n", "\t\n").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_was_saved(content):
    assert parse_config(content, "run.yaml") == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nstpes: 5", "line 2: unknown key 'stpes'. Did you mean steps?"),
        (b"steps: 5\nSteps: 6", "steps is set twice"),
        (b"steps: 2.000", "must be a whole number"),
        (b"steps: 2,000", "must be a whole number"),
        (b"learning_rate: nan", "must be a number"),
        (b"temperature: [4, 0]", "must be above 0"),
        (b"recipe: fast", "must be one of auto, graded"),
        (b"steps:\n  count: 5", "not nested"),
        (b"- steps", "key: value"),
        (b"steps: [1", "not valid YAML"),
        ("model: modèle".encode("cp1252"), "Save it as UTF-8"),
        (b"version: 2\nnew_key: 1", "format version 2"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message):
    with pytest.raises(UserError) as error:
        parse_config(content, "run.yaml")
    assert message in str(error.value)


def test_yaml_tags_run_nothing():
    assert parse_config(b"model: !!python/name:os.system x", "run.yaml") == {"model": "x"}


@given(st.text(), st.lists(st.text(min_size=1), max_size=3), st.floats(1e-12, 10), st.none() | st.booleans())
def test_a_written_config_reads_back_the_same(model, data, rate, hard):
    config = Config(model=model, data=data, learning_rate=rate, hard=hard)
    assert Config(**parse_config(config_text(config, [Config]).encode(), "run.yaml")) == config


def test_a_version_1_config_opens():
    config = Config(**read_config(Path(__file__).parents[1] / "fixtures" / "config-v1.yaml"))
    assert (config.model, config.data, config.steps) == ("HuggingFaceTB/SmolLM2-135M", ("c4.jsonl.gz",), 500)
    assert (config.pattern, config.seq_len, config.scale) == ("2:4", None, (100, 500))


def test_options_that_do_not_go_together_are_refused():
    with pytest.raises(UserError, match="Add --update-weights"):
        Config(recipe="sr-ste")
    with pytest.raises(UserError, match="two numbers"):
        replace(Config(), scale=(100,))
