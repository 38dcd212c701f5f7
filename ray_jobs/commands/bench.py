"""`maskllm bench`: a sparse model against its dense form, on this machine."""

from dataclasses import replace
from typing import Any

from maskllm.bench.compare import Timing, check_context, compare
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
    if not is_packed(hf_config):
        require_dense(hf_config)
    check_context(hf_config, config)
    format = format_name(hf_config) if is_packed(hf_config) else "packed"
    if config.update_report:
        report_to_update(config.update_report, format)
        config = replace(config, batch_sizes=(*config.batch_sizes, *speeds.BATCHES))
    found = compare(load_model(config), config, device)
    dense, sparse, notes = found.dense, found.sparse, list(found.notes)
    rows = [_row(batch, timing, sparse.timings[batch]) for batch, timing in dense.timings.items()]
    if any(row["speedup"] is None for row in rows):
        notes.append("Memory ran out where a time is missing.")
    if config.update_report:
        speedups = {row["batch"]: row["speedup"] for row in rows}
        if not all(speedups[batch] for batch in speeds.BATCHES):
            raise UserError("Memory ran out at a batch size that the report needs. Use a smaller --context.")
        add_speedups(config.update_report, format, speedups)
        notes.append(f"The report of {config.update_report} now has these speeds for {format}.")
    columns = {key: title for key, title in _COLUMNS.items() if device.type == "cuda" or "peak" not in key}
    lines = [
        f"Kernel: {found.kernel}",
        f"Weights in memory: dense {dense.weight_bytes / 1e9:.3f} GB, "
        f"sparse {sparse.weight_bytes / 1e9:.3f} GB ({sparse.weight_bytes / dense.weight_bytes:.0%})",
        f"One decoding step in transformers, at a context of {config.context}. A speed-up below 1 is a loss.",
        "",
        table(list(columns.values()), [[row[key] for key in columns] for row in rows]),
        *notes,
    ]
    data = {
        "kernel": found.kernel,
        "context": config.context,
        "weight_bytes": {"dense": dense.weight_bytes, "sparse": sparse.weight_bytes},
        "batches": rows,
        "notes": notes,
    }
    return Result(data, "\n".join(lines))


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
