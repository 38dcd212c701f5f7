"""From what the user asked for to a frozen `Run`. Only this makes a run's config, and it writes nothing."""

import logging
import os
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from maskllm import data, learning
from maskllm.config import Config
from maskllm.config.data import DataOptions
from maskllm.config.decision import DecisionOptions, examples_needed
from maskllm.config.prune import METHODS
from maskllm.config.settled import Settled
from maskllm.data.samples.objectives import span_layout
from maskllm.errors import UserError
from maskllm.evaluation.for_run import check_judging
from maskllm.generation.parts import made_from
from maskllm.inference.engines import engine_for
from maskllm.inference.turns import is_chat_model
from maskllm.io.digest import digest
from maskllm.io.storage import Location
from maskllm.learning.auto import experts_alone, fitting_recipe
from maskllm.learning.identity import GENERATED, JUDGING, SELECTED, Identity, identity_of
from maskllm.learning.prior import expand_mask_option, layers_to_prune, usable_loss
from maskllm.learning.recipes import recipe_of
from maskllm.masks import Mask, load_mask
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.model.fingerprint import files_fingerprint
from maskllm.model.layer_names import expand_lists
from maskllm.oneshot import sparsity_budget
from maskllm.packed.choice import require_packable_experts
from maskllm.pipeline.executor import Executor
from maskllm.pipeline.folder import STATE, RunFolder
from maskllm.pipeline.inputs import Loaded, Run
from maskllm.pipeline.selecting import settings_fingerprint
from maskllm.pipeline.text import answering_options, given_text
from maskllm.report.sharing import folders_of

log = logging.getLogger(__name__)

TASK_WINDOW = 1024  # short examples are packed, and attention costs more in a longer window
CHECKED_TOKENS = 1 << 17  # before the run starts. Its first stage tokenises them again
ROOM_FOR_A_REPLY = 512  # tokens, in the window of a run whose answers are yet to be written


def resolve(name: str, given: Config, executor: Executor) -> Run:
    """Make every quick refusal. Where this process cannot hold the model, the first stage makes the rest."""
    folder = RunFolder(given.out)
    folder.root.require_output(STATE)
    if given.wandb_project and not find_spec("wandb"):
        raise UserError("--wandb-project needs the wandb package. Run `pip install wandb`.")
    if given.format == "npz":  # from a config file that `export` reads too, perhaps
        log.warning("A run writes no .npz. Use `maskllm export --format npz` afterwards.")
        given = replace(given, format="hf")
    if given.max_hours and (stored := folder.load()) and folder.begun_as(0):  # its rounds have added steps
        given = replace(given, steps=max(given.steps, stored.settings["steps"]))
    given = learning.as_begun(given, begun := folder.begun_as(given.steps))
    answering = data.holds_only_prompts(given)
    for flag, held_out in (("--validation-data", given.validation_data), ("--test-data", given.test_data)):
        if data.holds_only_prompts(given.section(DataOptions, data=held_out)):
            raise UserError(
                f"{flag} holds prompts with no answers. Add the answers, or give these "
                "prompts as a part of --data, which the dense model answers."
            )
    # A run that has begun has its tokens, and a log of prompts is read as it is answered.
    if reads_text := given_text(given).data and not answering and not begun:
        data.check_sources(given_text(given))
    named = with_absolute_paths(expand_mask_option(given))
    selection = settings_fingerprint(named)
    loaded, hf_config = Loaded(named), loading.load_config(named)
    loading.require_dense(hf_config)
    empty = loading.empty_model(hf_config, named.trust_remote_code)  # refuses what is no causal model
    tokenizer, here = loaded.tokenizer, executor.holds_model
    named = named if begun else experts_alone(empty, named)
    named, seq_len, has_examples = _fitted_to_the_text(named, hf_config, tokenizer, begun, answering)
    packed = has_examples or named.document_ends == "isolate" or named.objective != "causal"
    learning.check_run(hf_config, named, seq_len)
    model = loaded.model if here else empty
    if named.objective == "span":
        span_layout(named, tokenizer, seq_len)
    if named.share or answering:
        engine_for(named, gpu=False)
    if here and reads_text:
        fit_splits(model, data.open_splits(given_text(named), tokenizer, seq_len, seq_len, CHECKED_TOKENS))
    prior = None if named.prior in METHODS else load_mask(named.prior, model)
    sparsity_budget.spare_weights(model, layers := layers_to_prune(model, named, prior), named)
    require_packable_experts(model, layers.pruned, named)
    if here or (prior and not begun):
        loss = executor.compute(partial(_usable_loss, loaded, prior, named))
    else:
        loss = named.loss or begun.get("loss") or recipe_of(named).loss

    if given.recipe == "auto" and not begun and loss == "distill":
        named = fitting_recipe(hf_config, named, seq_len, partial(executor.gpu_bytes, named), packed=packed)
    config = named.section(
        Settled, seq_len=seq_len, loss=loss, device="cpu", answers_prompts=answering, packed_windows=packed
    )
    fingerprints = {
        "model": files_fingerprint(config.model),
        "data": data.sources_fingerprint(config),
        "prior": prior.fingerprint() if prior else config.prior,
        GENERATED: _generated(config),
        SELECTED: selection,
    }
    identity = identity_of(config, seq_len, fingerprints) | {JUDGING: _judging(config)}
    if not folder.holds(identity):
        folder.state_for(identity)  # refuses another run's folder, before the machines are asked
        check_judging(config)
    if not folder.holds(identity, config.packing):
        config = replace(config, device=executor.device(named))
    return Run(name, given, config, recipe_of(config), identity, loaded, folders_of(given, named))


def _fitted_to_the_text(
    config: Config, hf_config: Any, tokenizer: Any, begun: Identity, answering: bool
) -> tuple[Config, int, bool]:
    """With the defaults that depend on whether the text is a task, the window, and if it has any examples."""
    if config.test_examples is None:  # chats that the model makes up show nothing about a task
        is_real = config.data or config.prompts or config.validation_data
        config = replace(config, test_examples=examples_needed(config.margin) if is_real else 0)
    window = loading.window_length(hf_config, config.seq_len)
    if begun.get("seq_len") == window:
        return config, window, config.recipe == "task"
    if not config.data:
        chats = _writes_chats(config, tokenizer)
        return learning.for_a_task(config) if chats else config, window, chats
    needed = data.windows_needed(config, tokenizer, ROOM_FOR_A_REPLY * answering)
    config = learning.for_a_task(config) if all(needed) else config
    if config.seq_len:
        return config, window, any(needed)
    # `auto` may turn to blockwise after this, and that run must find the same window when it goes on.
    is_task = config.recipe == "task" or (config.by_blocks and all(needed))
    least = min(window, TASK_WINDOW) if is_task else window
    return config, min(max(least, *needed), loading.max_positions(hf_config) or sys.maxsize), any(needed)


def _writes_chats(config: Config, tokenizer: Any) -> bool:
    prompts = config.section(DataOptions, data=config.prompts)
    return is_chat_model(config, tokenizer) and (
        not prompts.data or all(data.windows_needed(prompts, tokenizer, 1))
    )


def _generated(config: Settled) -> str:
    sampled = digest(made_from(config), config.share) if config.share else ""
    return sampled + (digest(made_from(answering_options(config))) if config.answers_prompts else "")


def _judging(config: Config) -> str:
    """What the decision went by. Another way of judging repeats the last stage, and no other."""
    if (options := config.section(DecisionOptions)) == DecisionOptions() and not config.max_hours:
        return ""
    file, _, function = options.scorer.rpartition(":")
    code = Path(file).read_bytes().hex() if os.path.isfile(file) else file
    return digest(vars(options) | {"scorer": [code, function]}, config.max_hours)


def _usable_loss(loaded: Loaded, prior: Mask | None, config: Config) -> str:
    return usable_loss(loaded.model, prior, config)


def with_absolute_paths(config: Config) -> Config:
    def whole(name: str) -> str:
        path = os.path.expanduser(name)
        return os.path.abspath(path) if os.path.exists(path) else name

    file, colon, function = config.scorer.rpartition(":")
    return replace(
        config,
        scorer=whole(file) + colon + function,
        model=whole(config.model),
        embedder=whole(config.embedder),
        index=whole(config.index),
        out=str(Location(config.out)),
        prior=config.prior if config.prior in METHODS else whole(config.prior),
        keep_dense=tuple(expand_lists(config.keep_dense)),
        prune_only=tuple(expand_lists(config.prune_only)),
    )
