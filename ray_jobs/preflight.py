"""The checks of a run that need no Ray and write nothing, and the settings that identify the run."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from maskllm import budget, data, learning, models
from maskllm.config import Config
from maskllm.config.data import DataOptions
from maskllm.config.learn import LearnOptions
from maskllm.config.prune import METHODS
from maskllm.config.schema import options_of
from maskllm.errors import UserError
from maskllm.layer_names import expand_lists
from maskllm.learning.prior import holding_mask, select, with_usable_loss
from maskllm.masks import load_mask
from maskllm.storage import Location
from ray_jobs import cluster
from ray_jobs.dispatch import require_lasting

# Options that say where and how fast a run goes, not what it learns. They may differ when it is resumed.
_FREE = {
    *("workers", "tensor_parallel", "micro_batch", "recompute", "compile", "device"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "trust_remote_code", "method"),
    *("validation_data", "test_data"),  # the data's fingerprint covers these, wherever they lie
}
_MODEL_FILES = (".safetensors", ".bin", "config.json", "tokenizer.json", "tokenizer.model")
_SAMPLES, _SAMPLE_BYTES = 256, 1024


@dataclass(frozen=True)
class Checked:
    config: Config  # with absolute paths, since workers have other working folders
    settings: dict[str, Any]
    inputs: list[str]  # the local paths that each node reads
    model_bytes: int
    checkpoint_bytes: int


def check(given: Config) -> Checked:
    require_lasting(given.out)
    if given.wandb_project and not find_spec("wandb"):
        raise UserError("--wandb-project needs the wandb package. Run `pip install wandb`.")
    data.check_sources(given)
    config = _absolute(holding_mask(given))
    hf_config = models.load_config(config)
    models.require_dense(hf_config)
    seq_len = models.window_length(hf_config, config.seq_len)
    learning.check_run(hf_config, config, seq_len)
    tokenizer = models.load_tokenizer(config)
    if cluster.is_given(config):  # a head has no room for weights and tokens: the first task checks those
        model = models.empty_model(hf_config, config.trust_remote_code)
    else:
        model = models.load_model(replace(config, dtype="auto"))
        sample = data.open_splits(config, tokenizer, seq_len, enough=seq_len)  # refuses too little text
        data.require_segments(model, sample.train)
    prior = None if config.prior in METHODS else load_mask(config.prior, model)
    budget.spare_weights(model, select(model, config, prior), config)

    names = (options_of(DataOptions) | options_of(LearnOptions)).keys() - _FREE
    settings = {name: getattr(config, name) for name in sorted(names)} | {"seq_len": seq_len}
    settings |= {"model": _model_fingerprint(config.model), "data": data.sources_fingerprint(config)}
    if prior:
        with_usable_loss(model, prior, config)
        settings |= {"prior": "a mask", "prior_mask": prior.fingerprint()}

    stores = [os.path.abspath(word) for word in config.data if os.path.exists(word) and data.is_store(word)]
    paths = [config.model, config.prior, *stores]
    return Checked(
        config=config,
        settings=json.loads(json.dumps(settings)),  # as they will be when read back
        inputs=[path for path in paths if os.path.isabs(path)],
        model_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        checkpoint_bytes=learning.checkpoint_bytes(hf_config, config),
    )


def _absolute(config: Config) -> Config:
    def whole(name: str) -> str:
        path = os.path.expanduser(name)
        return os.path.abspath(path) if os.path.exists(path) else name

    return replace(
        config,
        model=whole(config.model),
        out=str(Location(config.out)),
        prior=config.prior if config.prior in METHODS else whole(config.prior),
        keep_dense=tuple(expand_lists(config.keep_dense)),
        prune_only=tuple(expand_lists(config.prune_only)),
    )


def _model_fingerprint(name: str) -> str:
    """A hub model's name, or a hash of pieces of a folder's files, which is quick and survives a move."""
    folder = Path(models.model_source(name))
    if not folder.is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.name.endswith(_MODEL_FILES)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
