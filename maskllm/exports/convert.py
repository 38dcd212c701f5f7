"""The `export` command's work: from a stored model and mask to a folder, here or in an object store."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from maskllm.config.data import DataOptions
from maskllm.config.export import ExportOptions, FormatOptions
from maskllm.data import open_splits
from maskllm.errors import UserError
from maskllm.exports.destination import earlier_export, require_apart
from maskllm.exports.error_feedback import WINDOWS, Calibration
from maskllm.exports.write import export_model
from maskllm.finetuning.zeros import after_training
from maskllm.io.replacing import replacing
from maskllm.io.storage import Location
from maskllm.masks import MASK_FILE, Mask, load_mask, mask_of_model
from maskllm.masks.load import load_unpacked, run_weights, set_weights
from maskllm.model.checks import fit_splits
from maskllm.model.host import make_writable
from maskllm.model.loading import load_tokenizer, pick_device, window_length
from maskllm.packed.choice import choose
from maskllm.report.run import RunReport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    out: str
    format: str
    pattern: str
    layers: int
    bytes: int
    notices: list[str]


def export(options: ExportOptions) -> Exported:
    """Without a mask, the model must be sparse already, and only its format changes.

    Options that also name text, as a whole `Config` does, have the rounding calibrated on it.
    """
    out = Location(options.out)
    require_apart(out, {"--model": options.model, "--mask": options.mask})
    with replacing(out, earlier_export) as folder:
        tokenizer, model = load_tokenizer(options), load_unpacked(replace(options, dtype="auto"))
        mask = load_mask(options.mask, model) if options.mask else mask_of_model(model, options.model)
        if options.mask and options.format != "npz":
            make_writable(model)
            set_weights(model, run_weights(options.mask, mask, model))
        text = _calibration(model, tokenizer, options)
        if report := _run_report(options):
            report = _as_it_applies(report, model, mask, options, bool(text))
        dense, head = options.dense_layers, options.fp8_head
        notices = export_model(model, tokenizer, mask, folder, options.format, dense, head, text, report)
    pattern = str(mask.pattern or "unstructured")
    return Exported(options.out, options.format, pattern, len(mask.names), out.size(), notices)


def export_loaded(
    model: Any, tokenizer: Any, mask: Mask, out: Location, format: str, dense_layers: str | None = None
) -> None:
    """Export the user's own model object, which may have been fine-tuned or given adapters since `mask`."""
    FormatOptions(format=format, dense_layers=dense_layers)
    with replacing(out, earlier_export) as folder:
        model, mask = after_training(model, mask)
        export_model(model, tokenizer, mask, folder, format, dense_layers=dense_layers)


def _calibration(model: Any, tokenizer: Any, options: ExportOptions) -> Calibration | None:
    if not (isinstance(options, DataOptions) and options.data):
        return None
    if not replace(options, fp8_head=False).rounds:
        log.warning("--format %s rounds no weight, so --data is not read.", options.format)
        return None
    seq_len = window_length(model.config, options.seq_len)
    splits = fit_splits(model, open_splits(options, tokenizer, seq_len, enough=WINDOWS * seq_len))
    return Calibration(splits.train, pick_device(options))


def _as_it_applies(report: RunReport, model: Any, mask: Mask, options: ExportOptions, fed: bool) -> RunReport:
    """Without what the run found for another rounding. The card itself compares the formats' names."""
    own = choose(model, mask.named_for(model).layers(model), options)
    rows = [row for row in report.choices if row.format != own.format.name or row.method == own.method]
    if report.decision and (fed or options.fp8_head or report.served not in rows):
        report = replace(report, decision=report.decision.for_other_weights())
    return replace(report, choices=rows)


def _run_report(options: ExportOptions) -> RunReport | None:
    """The report of the local run that the mask, or else the sparse model, lies in."""
    source = Path(options.mask or options.model).expanduser()
    folder = source.parent if source.name == (MASK_FILE if options.mask else "model") else source
    try:
        return RunReport.load(folder) if (folder / "report.json").is_file() else None
    except UserError as error:
        log.warning("The model card gets no figures: %s", error)
        return None
