"""`maskllm sensitivity`: layers ranked by what pruning each one costs."""

import shlex
from dataclasses import asdict

from maskllm import models, oneshot, sensitivity
from maskllm.config import Config
from maskllm.data import open_splits, require_segments
from maskllm.errors import UserError
from maskllm.patterns import parse_pattern
from maskllm.storage import Location
from maskllm.tables import table
from ray_jobs.commands import Result
from ray_jobs.dispatch import dispatch


def main(config: Config) -> Result:
    out = Location(config.out)
    if config.sparsity and parse_pattern(config.pattern):
        raise UserError("To meet a --sparsity, give it to `maskllm prune` or `learn`. Here, use --worst.")
    if config.out:
        out.require_output(sensitivity.TABLE_FILE)
    found = dispatch(_measure, config)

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
        found.save(out)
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


def _measure(config: Config) -> sensitivity.Sensitivity:
    device, hf_config = models.pick_device(config), models.load_config(config)
    models.require_dense(hf_config)
    seq_len = models.window_length(hf_config, config.seq_len)
    oneshot.check(models.empty_model(hf_config, config.trust_remote_code), config)
    enough = (config.calibration_samples + config.score_windows) * seq_len
    splits = open_splits(config, models.load_tokenizer(config), seq_len, enough=enough)
    model = models.load_model(config)
    require_segments(model, splits.train)
    return sensitivity.measure(model, splits, config, device)
