"""The model card: the README.md of an export. It gets published, so it names no path or data file."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download

from maskllm.config.export import FormatOptions
from maskllm.config.prune import METHODS
from maskllm.errors import UserError
from maskllm.io.export_manifest import MANIFEST
from maskllm.io.storage import Location
from maskllm.masks import Mask
from maskllm.model.origin import is_hub_name, shareable_name
from maskllm.report.run import RunReport
from maskllm.report.sharing import without_folders

logger = logging.getLogger(__name__)

# Without its config or split, a data set on the hub cannot be told from a folder of another machine.
HUB_DATA = re.compile(r"\w[\w.-]*/[\w-]+(:[\w.-]*){1,2}")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
PUBLIC_LINK = re.compile(r"https?://[^@?\s]+|\w[\w.-]*")  # with no credentials, or a file of the export
LICENCE_KEYS = ("license", "license_name", "license_link")
EVAL_START, EVAL_END = "<!-- maskllm eval -->", "<!-- /maskllm eval -->"
RUN_MARK = "<!-- maskllm run {} -->"
LOADING_TITLE = "## How to load it"
NOT_MEASURED = "Not measured for this export. `maskllm eval` scores it on your text."

INSTALL_MASKLLM = "pip install ./maskllm  # a clone of maskllm; its git URL or a wheel works too"
LOAD_PLAIN = """\
The pruned weights are stored as zeros in place, so stock transformers and vLLM load this folder.
It is no smaller or faster than the base model until it is packed (`maskllm export --format packed`).

```sh
pip install torch transformers
```

```python
"""
LOAD_PACKED = f"""\
The weights are packed (only the kept values and their positions are stored) and need the `maskllm` package.

```sh
{INSTALL_MASKLLM}
maskllm serve --model PATH  # or `vllm serve PATH`
```

```python
import maskllm  # registers the packed format with transformers
"""
FROM_PRETRAINED = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(PATH)
tokenizer = AutoTokenizer.from_pretrained(PATH)
```

`PATH` is this folder, or its name on the hub."""
APPLY_MASK = f"""\
This folder holds a mask and no weights. To apply it to the base model:

```sh
{INSTALL_MASKLLM}
maskllm export --model BASE_MODEL --mask mask.npz --out pruned --format hf
```"""


def model_card(
    mask: Mask, options: FormatOptions, report: RunReport | None, data: Sequence[str] = (), source: str = ""
) -> str:
    """Markdown for an export with this mask, in the format of `options`.

    `report` is the run that made the mask, where there is one: it supplies the data and the figures.
    `source` is where the weights were loaded from, if the mask no longer says.
    """
    model = report.model if report else mask.model  # a run's own export is not the base model
    format, rounded = options.format, options.rounds_sparse
    method = f"{mask.method}, rounded to {format.removeprefix('packed-')}" if rounded else mask.method
    licence = (_base_licence(source) if source else {}) or _base_licence(model)
    sparsity = mask.pattern or "unstructured"
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["maskllm", "sparse"], **licence}
    if is_hub_name(shareable_name(model)):
        metadata["base_model"] = shareable_name(model)
    licence_name = licence.get("license_name") or licence.get("license")
    terms = _code(licence_name) if licence_name else "not found; see the base model's own files"
    words = without_folders(report.data, report.folders) if report else without_folders(list(data))
    sources = dict.fromkeys(public_data(word) for word in words if not re.fullmatch(r"[\d.]+", word))
    unnamed = "text that the base model wrote" if report else "none recorded"
    facts = {
        "Base model": _code(shareable_name(model)),
        "Licence of the base model, whose terms apply to this one": terms,
        "Sparsity": f"{sparsity}, in the linear layers of the decoder blocks",
        "Method": _code(method),
        "Kept weights": "updated" if mask.weights_changed or options.rounds else "equal to the base model's",
        "Data": ", ".join(sources) or unnamed,
    }
    loading = (LOAD_PLAIN if format == "hf" else LOAD_PACKED) + FROM_PRETRAINED
    own = ("hf", "packed") if format in ("hf", "npz") else (format,)  # formats that compute the same
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_code(Path(shareable_name(model)).name)}, {sparsity} sparse",
        "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        "## Quality",
        *([*_decision(report, own), _figures(report, own)] if report else [NOT_MEASURED]),
        LOADING_TITLE,
        APPLY_MASK if format == "npz" else loading,
        *([RUN_MARK.format(report.run_id)] if report and report.run_id else []),
    ]
    return "\n\n".join(sections) + "\n"


def card_to_update(model: str, mask: str) -> Location:
    """The card that `eval --update-card` will write to. It is checked before anything is scored."""
    card = Location(model) / "README.md"
    if mask or not ((Location(model) / MANIFEST).exists() and card.exists()):
        raise UserError(
            "--update-card writes into the README.md of one of maskllm's exports. Give that folder as "
            "--model, with no --mask."
        )
    return card


def add_evaluation(card: Location, results: str) -> None:
    """Put `results` in place of the last ones, and keep all else that the card's owner has written."""
    text = card.read_bytes().decode(errors="surrogateescape")
    block = f"{EVAL_START}\n\n{results}\n\n{EVAL_END}"
    start, end = text.find(EVAL_START), text.rfind(EVAL_END)
    if 0 <= start < end:
        text = text[:start] + block + text[end + len(EVAL_END) :]
    elif NOT_MEASURED in text:
        text = text.replace(NOT_MEASURED, block, 1)
    else:
        before, title, after = text.partition(LOADING_TITLE)
        text = f"{before.rstrip()}\n\n{block}\n\n{title}{after}"
    card.write_bytes(text.encode(errors="surrogateescape"))


def public_name(name: str) -> str:
    """A model or mask as Markdown that is safe in a table, without the folders above it."""
    return _cell(shareable_name(name))


def public_data(name: str) -> str:
    """Even a file's name can say whose data it is."""
    return _cell(name) if HUB_DATA.fullmatch(name) else "private data"


def _decision(report: RunReport, own: Sequence[str]) -> list[str]:
    if not (report.decision and report.served):
        return []
    if report.served.format in own:
        return [report.decision.markdown()]
    return [report.decision.for_other_weights(f"as `{report.served.format}`").markdown()]


def _figures(report: RunReport, own: Sequence[str]) -> str:
    if any(choice.format in own for choice in report.choices):
        shown = [choice for choice in report.choices if choice.format in own or not choice.is_sparse]
        rows = [("This model" if x.is_sparse else f"{x.label} ({x.method})", x.perplexity) for x in shown]
    elif "packed" in own:
        rows = replace(report, prior=report.prior if report.prior in METHODS else "given").quality()
    else:
        return NOT_MEASURED  # the run scored no model with these rounded weights
    lines = "\n".join(f"| {_cell(label)} | {value:.2f} |" for label, value in rows)
    return (
        f"| Model | Perplexity |\n|---|---:|\n{lines}\n\n"
        f"Measured on {report.test_tokens:,} tokens of the run's test split, in windows of "
        f"{report.seq_len:,}. It was made with the {_code(report.recipe)} recipe in "
        f"{report.steps:,} steps on {report.tokens:,} tokens. The gap can be larger on other text."
    )


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _code(text: str) -> str:
    """A Markdown code span that no `text` can end early."""
    text = " ".join(text.splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _base_licence(model: str) -> dict[str, str]:
    """The licence fields of the base model's own card; none where it has no readable card."""
    try:
        path = Path(hf_hub_download(model, "README.md")) if is_hub_name(model) else Path(model, "README.md")
        found = FRONT_MATTER.match(path.read_text(encoding="utf-8-sig"))
        metadata = yaml.safe_load(found[1]) if found else {}
        given = {key: metadata[key] for key in LICENCE_KEYS if isinstance(metadata.get(key), str)}
        return {
            key: text for key, text in given.items() if key != "license_link" or PUBLIC_LINK.fullmatch(text)
        }
    except Exception as error:  # the hub client raises many kinds, and none is worth losing an export for
        logger.debug("No licence found for %s: %s", model, error)
        return {}
