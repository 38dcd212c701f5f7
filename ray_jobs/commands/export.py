"""`maskllm export`"""

import shlex
from dataclasses import asdict, replace

from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.exports import export
from maskllm.manifest import MANIFEST
from maskllm.storage import Location
from ray_jobs.commands import Result
from ray_jobs.dispatch import dispatch


def main(config: Config) -> Result:
    done = dispatch(export, replace(config, device="cpu"))
    if not (Location(done.out) / MANIFEST).exists():
        raise UserError(
            f"The export is in {done.out} on the worker alone: this node does not see it. Give an --out on "
            "shared storage, or an s3:// or gs:// URL."
        )
    out = shlex.quote(done.out)
    advice = {
        "hf": "Stock transformers and vLLM load it. Zeros in a dense file save no space and no time"
        + (": --format packed does." if done.pattern == "2:4" else f", and {done.pattern} cannot be packed."),
        "packed": f"Packed 16-bit layers take 9/16 of their dense bytes. Next: maskllm serve --model {out}",
        "packed-fp8": "The kept weights are rounded to 8 bits, and take 5/16 of the dense 16-bit bytes. "
        f"Score it before you serve it: maskllm eval --model {out} --data HELD_OUT_TEXT",
        "npz": "mask.npz holds bits only: it cannot tell its own model from another of the same shape.",
    }
    summary = (
        f"Wrote {done.out}: {done.format}, {done.layers} layers {done.pattern}, {done.bytes / 1e6:,.1f} MB."
    )
    return Result(asdict(done), f"{summary}\n{advice[done.format]}")
