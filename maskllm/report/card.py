"""The model card: the README.md of an export."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from maskllm.report.run import RunReport

logger = logging.getLogger(__name__)

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
LICENCE_KEYS = ("license", "license_name", "license_link")

LOADING = {
    "hf": """\
The pruned weights are stored as zeros in place, so stock transformers and vLLM load this folder.
It is no smaller or faster than the base model until it is packed (`maskllm export --format packed`).

```python
from transformers import AutoModelForCausalLM, AutoTokenizer
""",
    "packed": """\
The weights are packed (kept values and their places), and need the `maskllm` package.
With it installed, `maskllm serve --model PATH` and `vllm serve PATH` load this folder, and so does:

```python
import maskllm  # registers the packed format with transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
""",
}
FROM_PRETRAINED = """
model = AutoModelForCausalLM.from_pretrained(PATH)
tokenizer = AutoTokenizer.from_pretrained(PATH)
```"""
APPLY_MASK = """\
This folder holds a mask and no weights. To apply it to the base model:

```sh
maskllm export --model BASE_MODEL --mask mask.npz --out pruned --format hf
```"""


def model_card(
    *,
    model: str,
    method: str,
    pattern: str | None,
    weights_changed: bool = False,
    format: str = "hf",
    data: Sequence[str] = (),
    report: RunReport | None = None,
) -> str:
    """Markdown for an export of the base `model`. A `pattern` of None is unstructured sparsity.

    `report` is the run that made the mask, where there is one: it supplies the data and the figures.
    """
    model = report.model if report else model  # a run's own export is not the base model
    licence = _base_licence(model)
    sparsity = pattern or "unstructured"
    metadata: dict[str, Any] = {"library_name": "transformers", "tags": ["maskllm", "sparse"], **licence}
    if _is_hub_name(model):
        metadata["base_model"] = model
    licence_name = licence.get("license_name") or licence.get("license")
    terms = _code(licence_name) if licence_name else "not found; see the base model's own files"
    sources = report.data if report else data
    facts = {
        "Base model": _code(model),
        "Licence of the base model, whose terms apply to this one": terms,
        "Sparsity": f"{sparsity}, in the linear layers of the decoder blocks",
        "Method": _code(method),
        "Kept weights": "updated" if weights_changed else "equal to the base model's",
        "Data": ", ".join(map(_code, sources)) or "none recorded",
    }
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_code(Path(model).name or model)}, {sparsity} sparse",
        "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        "## Quality",
        _figures(report)
        if report
        else "Not measured for this export. `maskllm eval` scores it on your text.",
        "## How to load it",
        APPLY_MASK if format == "npz" else LOADING[format] + FROM_PRETRAINED,
    ]
    return "\n\n".join(sections) + "\n"


def _figures(report: RunReport) -> str:
    rows = "\n".join(
        f"| {_code(label).replace('|', chr(92) + '|')} | {value:.2f} |" for label, value in report.quality()
    )
    return (
        f"| Model | Perplexity |\n|---|---:|\n{rows}\n\n"
        f"Measured on {report.test_tokens:,} tokens of the run's test split, in windows of "
        f"{report.seq_len:,}. It was made with the {_code(report.recipe)} recipe in "
        f"{report.steps:,} steps on {report.tokens:,} tokens. Other text can lose more: test your own task."
    )


def _code(text: str) -> str:
    """A Markdown code span that no `text` can end early."""
    text = " ".join(text.splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _is_hub_name(model: str) -> bool:
    return HUB_NAME.fullmatch(model) is not None and not Path(model).exists()


def _base_licence(model: str) -> dict[str, str]:
    """The licence fields of the base model's own card; none where it has no readable card."""
    try:
        if _is_hub_name(model):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "README.md"))
        else:
            path = Path(model) / "README.md"
        found = FRONT_MATTER.match(path.read_text(encoding="utf-8-sig"))
        metadata = yaml.safe_load(found[1]) if found else {}
        return {key: metadata[key] for key in LICENCE_KEYS if isinstance(metadata.get(key), str)}
    except Exception as error:  # the hub client raises many kinds, and none is worth losing an export for
        logger.debug("No licence found for %s: %s", model, error)
        return {}
