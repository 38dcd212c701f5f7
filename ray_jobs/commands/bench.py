"""`maskllm bench`: a sparse model against its dense form, on this machine."""

from dataclasses import replace
from typing import Any

import torch

from maskllm.bench.compare import Timing, check_context, compare
from maskllm.bench.serving import compare_served
from maskllm.config import Config
from maskllm.errors import UserError
from maskllm.io.tables import table
from maskllm.model.loading import load_config, load_model, pick_device, require_dense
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
    device, hf_config = pick_device(config), load_config(config)
    format = format_name(hf_config) if is_packed(hf_config) else "packed"
    if config.update_report:
        report_to_update(config.update_report, format)
        config = replace(config, batch_sizes=(*config.batch_sizes, *speeds.BATCHES))
    hardware = f"one {torch.cuda.get_device_name(device)}" if device.type == "cuda" else "a CPU"
    data, lines = (compare_served(config), []) if config.prompts else _one_step(config, hf_config)
    data["measured_on"] += f" on {hardware}"
    lines.append(f"Measured for {data['measured_on']}. A speed-up below 1 is a loss.")
    if data["against"] == "fp8":
        lines.append(
            f"With {max(config.batch_sizes)} requests at once, it has {speeds.in_words(data['speedup'])}."
        )
    if config.update_report:
        speedups = {row["batch"]: row["speedup"] for row in data["batches"]}
        if not all(speedups[batch] for batch in speeds.BATCHES):
            raise UserError("Memory ran out at a batch size that the report needs. Use a smaller --context.")
        add_speedups(config.update_report, format, speedups, data["against"], data["measured_on"])
        data["notes"].append(f"The report of {config.update_report} now has these speeds for {format}.")
    rows = data["batches"]
    columns = [key for key in _COLUMNS if any(row.get(key) for row in rows)]
    figures = table([_COLUMNS[key] for key in columns], [[row[key] for key in columns] for row in rows])
    return Result(data, "\n".join([*lines, "", figures, *data["notes"]]))


def _one_step(config: Config, hf_config: Any) -> tuple[dict[str, Any], list[str]]:
    if config.reference or config.reply_tokens or config.tensor_parallel > 1:
        raise UserError(
            "--reference, --reply-tokens and --tensor-parallel are for timing vLLM. Add --prompts."
        )
    if not is_packed(hf_config):
        require_dense(hf_config)
    check_context(hf_config, config)
    found = compare(load_model(config), config, pick_device(config))
    dense, sparse, notes = found.dense, found.sparse, list(found.notes)
    rows = [_row(batch, timing, sparse.timings[batch]) for batch, timing in dense.timings.items()]
    if any(row["speedup"] is None for row in rows):
        notes.append("Memory ran out where a time is missing.")
    on = f"one decoding step at a context of {config.context}, in transformers"
    lines = [
        f"Kernel: {found.kernel}",
        f"Weights in memory: dense {dense.weight_bytes / 1e9:.3f} GB, "
        f"sparse {sparse.weight_bytes / 1e9:.3f} GB ({sparse.weight_bytes / dense.weight_bytes:.0%})",
        "The dense side is not rounded. --prompts times vLLM beside dense FP8.",
    ]
    data = {
        "kernel": found.kernel,
        "context": config.context,
        "weight_bytes": {"dense": dense.weight_bytes, "sparse": sparse.weight_bytes},
        "against": "dense",
        "measured_on": on,
        "batches": rows,
        "notes": notes,
    }
    return data, lines


def _row(batch: int, dense: Timing | None, sparse: Timing | None) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"batch": batch}
    for name, timing in ("dense", dense), ("sparse", sparse):
        if timing:
            row[f"{name}_ms"] = timing.step_seconds * 1000
            row[f"{name}_tokens_per_second"] = batch / timing.step_seconds
            row[f"{name}_peak_gb"] = timing.peak_bytes and timing.peak_bytes / 1e9
    if dense and sparse:
        row["speedup"] = dense.step_seconds / sparse.step_seconds
        row["layer_speedup"] = dense.layer_seconds / sparse.layer_seconds
    return row
