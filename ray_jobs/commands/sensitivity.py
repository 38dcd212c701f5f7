"""`maskllm sensitivity`: layers ranked by what pruning each one costs."""

import logging
import shlex
from contextlib import nullcontext
from dataclasses import asdict

from maskllm import oneshot
from maskllm.config import Config
from maskllm.data import open_splits
from maskllm.errors import UserError
from maskllm.io.replacing import replacing
from maskllm.io.storage import Location
from maskllm.io.tables import table
from maskllm.model import loading
from maskllm.model.checks import fit_splits
from maskllm.model.patterns import parse_pattern
from maskllm.oneshot import sensitivity
from maskllm.pipeline.results import Results
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result

log = logging.getLogger(__name__)


def main(config: Config) -> Result:
    out = Location(config.out)
    if config.sparsity and parse_pattern(config.pattern):
        raise UserError("To meet a --sparsity, give it to `maskllm prune` or `learn`. Here, use --worst.")
    with replacing(out, _earlier_result) if config.out else nullcontext() as folder:
        found = dispatch(_measure, config)
        if folder:
            found.save(Location(folder))
            _keep_earlier(out, Location(folder))

    worst = found.costs[: found.worst]
    share = sum(cost.weights for cost in worst) / sum(cost.weights for cost in found.costs)
    rows = [(c.layer, c.weights, f"{c.perplexity:.3f}", f"{c.increase:+.2%}") for c in found.costs]
    lines = [
        f"{found.title}. Dense perplexity: {found.dense:.3f}, on {found.tokens:,} held-out tokens.\n",
        table(["Layer", "Weights", "Perplexity", "Rise"], rows) + "\n",
        *found.notes,
        f"Keeping the costliest {found.worst} dense leaves {share:.1%} of these weights unpruned.",
    ]
    if config.out:
        lines.append(f"Wrote the table, the plot and that list to {out}.")
    names = [str(out / sensitivity.LIST_FILE)] if config.out else [cost.layer for cost in worst]
    lines.append(f"Next: add this to `maskllm prune`, `learn` or `run`: --keep-dense {shlex.join(names)}")
    data = {
        "perplexity": found.dense,
        "tokens": found.tokens,
        "layers": [asdict(cost) for cost in found.costs],
        "keep_dense": [cost.layer for cost in worst],
        "notes": found.notes,
    }
    return Result(data, "\n".join(lines))


def _earlier_result(out: Location) -> list[str]:
    out.require_output(sensitivity.TABLE_FILE)
    return []


def _keep_earlier(out: Location, new: Location) -> None:
    """The list is made to be edited, so a result that differs from the new one is kept beside it."""
    earlier = {x.name: (out / x.name).read_bytes() for x in new.children() if (out / x.name).exists()}
    if any(content != (new / name).read_bytes() for name, content in earlier.items()):
        place = Results(out).free_place("ranking")
        for name, content in earlier.items():
            (new / place / name).write_bytes(content)
        log.info("The earlier result, with any edits of yours, is kept in %s.", out / place)


def _measure(config: Config) -> sensitivity.Sensitivity:
    device, hf_config = loading.pick_device(config), loading.load_config(config)
    loading.require_dense(hf_config)
    seq_len = loading.window_length(hf_config, config.seq_len)
    oneshot.check(loading.empty_model(hf_config, config.trust_remote_code), config)
    enough = (config.calibration_samples + config.score_windows) * seq_len
    splits = open_splits(config, loading.load_tokenizer(config), seq_len, enough=enough)
    model = loading.load_model(config)
    return sensitivity.measure(model, fit_splits(model, splits), config, device)
