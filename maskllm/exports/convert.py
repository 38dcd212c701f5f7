"""The `export` command's work: from a stored model and mask to a folder, here or in an object store."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from maskllm.config.export import ExportOptions
from maskllm.errors import UserError
from maskllm.exports.write import card_for, check_output, export_model
from maskllm.masks import MASK_FILE, load_mask, mask_of_model
from maskllm.models import load_config, load_model, load_tokenizer, require_dense
from maskllm.packed import is_packed, unpack_model
from maskllm.report import RunReport
from maskllm.storage import Location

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
    """Without a mask, the model must be sparse already, and only its format changes."""
    out = Location(options.out)
    _check_destination(out, options)
    if not is_packed(config := load_config(options)):
        require_dense(config)
    tokenizer = load_tokenizer(options)
    model = load_model(replace(options, dtype="auto"))
    unpack_model(model)
    mask = load_mask(options.mask, model) if options.mask else mask_of_model(model, options.model)
    card = card_for(mask, options.format, _run_report(options))
    if out.is_local:
        notices = export_model(model, tokenizer, mask, out.fetch(), options.format, card)
    else:
        with out.writing_folder() as folder:
            notices = export_model(model, tokenizer, mask, folder, options.format, card)
    pattern = str(mask.pattern or "unstructured")
    return Exported(options.out, options.format, pattern, len(mask.names), out.size(), notices)


def _check_destination(out: Location, options: ExportOptions) -> None:
    for flag, source in (("--model", options.model), ("--mask", options.mask)):
        if source and out.is_local and Location(source).is_local:
            path = Location(source).fetch()
            if path.exists() and path.resolve().is_relative_to(out.fetch().resolve()):
                raise UserError(f"--out would replace the {flag} that it is made from. Choose another --out.")
    check_output(out)


def _run_report(options: ExportOptions) -> RunReport | None:
    """The report of the local run that the mask, or else the sparse model, lies in."""
    source = Path(options.mask or options.model).expanduser()
    folder = source.parent if source.name == (MASK_FILE if options.mask else "model") else source
    try:
        return RunReport.load(folder) if (folder / "report.json").is_file() else None
    except UserError as error:
        log.warning("The model card gets no figures: %s", error)
        return None
