"""A run as it was asked for, checked and resolved once. Nothing here writes anything."""

import logging
import os
import shlex
from dataclasses import dataclass, replace
from importlib.util import find_spec

from maskllm import data, learning
from maskllm.config import Config
from maskllm.config.prune import METHODS
from maskllm.config.run import RunOptions
from maskllm.config.schema import options_of
from maskllm.data.samples.objectives import span_layout
from maskllm.errors import UserError
from maskllm.generation.parts import made_from
from maskllm.inference.engines import engine_for
from maskllm.io.digest import digest
from maskllm.io.storage import Location
from maskllm.learning.identity import SELECTED, UNLOOP, Identity, identity_of
from maskllm.learning.prior import expand_mask_option, layers_to_prune, with_usable_loss
from maskllm.masks import load_mask
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.model.fingerprint import files_fingerprint
from maskllm.model.layer_names import expand_lists
from maskllm.oneshot import sparsity_budget
from maskllm.pipeline import unlooping
from maskllm.pipeline.folder import GENERATED, RunFolder
from maskllm.pipeline.needs import Needs
from maskllm.pipeline.payback import disk_bytes
from maskllm.pipeline.selecting import settings_fingerprint
from maskllm.pipeline.text import given_text
from maskllm.pipeline.workbench import Workbench

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSpec:
    name: str  # of the command. `learn` makes no SparseGPT pass for comparison's sake alone; `run` does
    given: Config  # as the user wrote it
    config: Config  # with shorthands expanded, and absolute paths, since workers have other working folders
    identity: Identity
    model_bytes: int
    checkpoint_bytes: int

    @property
    def command(self) -> str:
        """Repeats the run, with no config file."""
        words = ["maskllm", self.name]
        for name, option in options_of(RunOptions).items():
            value = getattr(self.given, name)
            if value == option.default or name == "address":
                continue
            if isinstance(value, bool):
                words.append(option.flag if value else option.flag.replace("--", "--no-", 1))
            else:
                words += [option.flag, *map(str, value if option.many else [value])]
        return shlex.join(words)

    def needs(self, writer: str, learned: bool) -> Needs:
        config, folder = self.config, RunFolder(self.config.out)
        stores = [
            os.path.abspath(word) for word in config.data if os.path.exists(word) and data.is_store(word)
        ]
        results = disk_bytes(self.model_bytes, 0, config)
        in_all = disk_bytes(self.model_bytes, self.checkpoint_bytes, config) - folder.checkpoints.size()
        return Needs(
            out=folder.root,
            writer=writer,
            inputs=[path for path in (config.model, config.prior, *stores) if os.path.isabs(path)],
            out_bytes=results if learned else max(results, in_all),
            staging_bytes=max(self.model_bytes, self.checkpoint_bytes),
        )


def resolve(name: str, given: Config, holds_model: bool) -> tuple[RunSpec, Workbench]:
    """Make every quick refusal. Without `holds_model`, the first stage checks the weights and tokens."""
    folder = RunFolder(given.out)
    folder.require_ours()
    if given.wandb_project and not find_spec("wandb"):
        raise UserError("--wandb-project needs the wandb package. Run `pip install wandb`.")
    if given.format == "npz":  # from a config file that `export` reads too, perhaps
        log.warning("A run writes no .npz. Use `maskllm export --format npz` afterwards.")
        given = replace(given, format="hf")
    if given_text(given).data:
        data.check_sources(given_text(given))
    begun = folder.begun_as(given.steps)
    given = learning.as_begun(given, begun)
    unlooped_from = unlooping.first_step(given, begun)
    named = with_absolute_paths(expand_mask_option(given))
    selection = settings_fingerprint(named)
    hf_config = loading.load_config(named)
    loading.require_dense(hf_config)
    seq_len = loading.window_length(hf_config, named.seq_len)
    bench = Workbench(config := replace(named, seq_len=seq_len))
    learning.check_run(hf_config, config, seq_len)
    tokenizer = bench.tokenizer
    model = bench.model if holds_model else loading.empty_model(hf_config, config.trust_remote_code)
    if config.objective == "span":
        span_layout(config, tokenizer, seq_len)
    if config.share:
        engine_for(config, gpu=False)
    sample = None
    if holds_model and (own := given_text(config)).data:
        sample = data.open_splits(own, tokenizer, seq_len, enough=seq_len)  # refuses too little text
        fit_splits(model, sample)
    prior = None if config.prior in METHODS else load_mask(config.prior, model)
    sparsity_budget.spare_weights(model, layers_to_prune(model, config, prior), config)
    usable = with_usable_loss(model, prior, config) if prior else config
    if config.unloop:
        unlooping.require_chats(usable, tokenizer, sample.train if sample else None)

    fingerprints = {
        "model": files_fingerprint(config.model),
        "data": data.sources_fingerprint(config),
        "prior": prior.fingerprint() if prior else config.prior,
        GENERATED: digest(made_from(config), config.share) if config.share else "",
        SELECTED: selection,
    }
    identity = identity_of(config, seq_len, fingerprints) | {UNLOOP: unlooped_from}
    sizes = sum(weight.nbytes for weight in model.parameters()), learning.checkpoint_bytes(hf_config, config)
    return RunSpec(name, given, config, identity, *sizes), bench


def with_absolute_paths(config: Config) -> Config:
    def whole(name: str) -> str:
        path = os.path.expanduser(name)
        return os.path.abspath(path) if os.path.exists(path) else name

    return replace(
        config,
        model=whole(config.model),
        embedder=whole(config.embedder),
        index=whole(config.index),
        out=str(Location(config.out)),
        prior=config.prior if config.prior in METHODS else whole(config.prior),
        keep_dense=tuple(expand_lists(config.keep_dense)),
        prune_only=tuple(expand_lists(config.prune_only)),
    )
