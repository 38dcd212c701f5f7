"""`maskllm export`"""

import shlex
from dataclasses import asdict, replace

from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.exports.convert import export
from maskllm.io.export_manifest import MANIFEST
from maskllm.io.storage import Location
from maskllm.model.weight_format import weight_format
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result


def main(config: Config) -> Result:
    done = dispatch(export, config if config.data else replace(config, device="cpu"))
    require_visible(Location(done.out) / MANIFEST)
    out = shlex.quote(done.out)
    advice = {
        "hf": "Stock transformers and vLLM load it. Zeros in a dense file save no space and no time"
        + (": --format packed does." if done.pattern == "2:4" else f", and {done.pattern} cannot be packed."),
        "packed": f"Packed 16-bit layers take 9/16 of their dense bytes. Next: maskllm serve --model {out}",
        "npz": "mask.npz holds bits only: it cannot tell its own model from another of the same shape.",
    }
    if (format := weight_format(done.format)).rounds:
        advice[done.format] = (
            f"The kept weights are rounded to {format.bits} bits, so packed layers take "
            f"{format.bits_per_weight:g} bits a weight instead of 16. "
            f"Score it before you serve it: maskllm eval --model {out} --data HELD_OUT_TEXT"
        )
    summary = (
        f"Wrote {done.out}: {done.format}, {done.layers} layers {done.pattern}, {done.bytes / 1e6:,.1f} MB."
    )
    return Result(asdict(done), f"{summary}\n{advice[done.format]}")


def require_visible(written: Location) -> None:
    if not written.exists():
        raise UserError(
            f"{written} is on the worker alone: this node does not see it. Give an --out on shared storage, "
            "or an s3:// or gs:// URL."
        )
