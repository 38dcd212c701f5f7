"""`maskllm bench`: a sparse model against its dense form, on this machine."""

from dataclasses import replace

import torch

from maskllm.bench.compare import compare
from maskllm.bench.serving import compare_served
from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.io.tables import table
from maskllm.model.loading import load_config, pick_device
from maskllm.packed import format_name, is_packed
from maskllm.report import speeds
from maskllm.report.page import add_speedups, report_to_update
from ray_jobs.cluster.dispatch import dispatch
from ray_jobs.commands import Result

_COLUMNS = {
    "batch": "Batch",
    "dense_ms": "Dense ms",
    "sparse_ms": "Sparse ms",
    "dense_tokens_per_second": "Dense tokens/s",
    "sparse_tokens_per_second": "Sparse tokens/s",
    "speedup": "Speed-up",
    "layer_speedup": "2:4 layers alone",
    "dense_peak_gb": "Dense GB",
    "sparse_peak_gb": "Sparse GB",
}


def main(config: Config) -> Result:
    return dispatch(_bench, config)


def _bench(config: Config) -> Result:
    if not config.prompts and (config.reference or config.reply_tokens or config.tensor_parallel > 1):
        raise UserError("--reference, --reply-tokens and --tensor-parallel are for vLLM. Add --prompts.")
    device, hf_config = pick_device(config), load_config(config)
    format = format_name(hf_config) if is_packed(hf_config) else "packed"
    if config.update_report:
        report_to_update(config.update_report, format)
        config = replace(config, batch_sizes=(*config.batch_sizes, *speeds.BATCHES))
    hardware = f"one {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "a CPU"
    data = compare_served(config) if config.prompts else compare(config)
    data["measured_on"] += f" on {hardware}"
    rows, lines = data["batches"], [f"Measured for {data['measured_on']}. A speed-up below 1 is a loss."]
    if data["against"] == "fp8":
        lines.append(f"With {rows[-1]['batch']} requests at once, it has {speeds.in_words(data['speedup'])}.")
    if not config.prompts:
        dense, sparse = (size / 1e9 for size in data["weight_bytes"].values())
        lines += [
            "The dense side is not rounded. --prompts times vLLM beside dense FP8.",
            f"Kernel: {data['kernel']}",
            f"Weights in memory: dense {dense:.3f} GB, sparse {sparse:.3f} GB ({sparse / dense:.0%})",
        ]
    if config.update_report:
        speedups = {row["batch"]: row["speedup"] for row in rows}
        if not all(speedups[batch] for batch in speeds.BATCHES):
            raise UserError("Memory ran out at a batch size that the report needs. Use a smaller --context.")
        add_speedups(config.update_report, format, speedups, data["against"], data["measured_on"])
        data["notes"].append(f"The report of {config.update_report} now has these speeds for {format}.")
    columns = [key for key in _COLUMNS if any(row.get(key) for row in rows)]
    figures = table([_COLUMNS[key] for key in columns], [[row[key] for key in columns] for row in rows])
    return Result(data, "\n".join([*lines, "", figures, *data["notes"]]))
