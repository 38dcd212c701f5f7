"""An evaluation as Markdown, for the terminal and the model card."""

from collections.abc import Callable, Sequence
from typing import Any

from maskllm.evaluation.figures import Figures
from maskllm.evaluation.for_eval import Evaluation
from maskllm.io.tables import table
from maskllm.report.card import public_data, public_name

Columns = dict[str, tuple[str, str]]  # figure -> its title and number format

TEXT: Columns = {
    "accuracy": ("accuracy", ".2%"),
    "last_token_accuracy": ("last token alone", ".2%"),
    "perplexity": ("perplexity", ",.2f"),
    "perplexity_ratio": ("times dense", ",.3f"),
    "adjusted_perplexity": ("per word", ",.2f"),
    "loss": ("loss", ".4f"),
    "bits_per_byte": ("bits per byte", ".3f"),
    "kl": ("KL", ".4f"),
    "agreement": ("top-1 agreement", ".2%"),
}
REPLIES: Columns = {
    "loop_rate": ("loops", ".0%"),
    "stop_rate": ("stops", ".0%"),
    "reply_length": ("tokens a reply", ",.0f"),
    "length_ratio": ("times dense", ".2f"),
    "valid_json": ("valid JSON", ".0%"),
    "valid_tool_calls": ("valid tool calls", ".0%"),
    "exact_match": ("exact match", ".1%"),
    "score": ("score", ".1%"),
    "same_answer": ("same answer", ".1%"),
    "unreadable": ("unreadable", ".0%"),
    "failed_requests": ("failed requests", ",d"),
}


def markdown(done: Evaluation, public: bool = False) -> str:
    """A `public` text names no folder, server or data file."""
    shown_model, shown = (public_name, public_data) if public else (str, str)

    first, protocol, dense = done.rows[0], done.protocol, done.dense
    rows = [(f"{dense.candidate.label(shown_model)} (reference)", dense)] if dense else []
    rows += [(row.candidate.label(shown_model), row) for row in done.rows]
    figures, parts = [(title, row.figures) for title, row in rows], []
    if first.windows:
        parts.append(_table("model", TEXT, figures, [row.dtype for _, row in rows]))
        parts.append(_protocol(protocol, first.figures.values, shown))
    for number, source in enumerate(first.sources, 1):
        own = [(title, row.sources[source]) for title, row in rows if source in row.sources]
        parts.append(_table(f"on source {number}" if public else f"on {source}", TEXT, own))
    if "prompts" in protocol:
        template = ", in the chat template" if protocol["chat_template"] else ""
        parts.append(_table("replies of", REPLIES, figures))
        parts.append(
            f"Greedy replies of up to {protocol['reply_tokens']:,} tokens to {protocol['prompts']:,} "
            f"prompts of {' '.join(map(shown, protocol['prompt_data']))}{template}."
        )
    if first.harness.values:
        columns = {key: (key, ",.3f") for key in first.harness.values}
        limit = protocol["harness_limit"]
        parts.append(_table("harness", columns, [(title, row.harness) for title, row in rows]))
        parts.append(
            f"Run by lm-evaluation-harness on {f'up to {limit:,}' if limit else 'all'} examples a task."
        )
    notes = [f"{title} is simulated: {row.method}." for title, row in rows if row.method]
    if any(row.figures.intervals or row.harness.intervals for _, row in rows):
        notes.append("± covers the 95 % confidence interval.")
    notes += [f"Warning: {warning}" for warning in done.warnings]
    parts.append("\n".join(notes))
    if done.decision and not public and (worst := [x for x in done.decision.slices if x.sparse < x.dense]):
        cells = [[x.kind, x.name, x.examples, x.dense, x.sparse, "yes" * x.harmed] for x in worst]
        parts.append(table(["Where it broke", "", "Examples", "Dense", "Sparse", "Beyond chance"], cells))
    return "\n\n".join(filter(None, [*parts, done.decision.markdown() if done.decision else ""]))


def _table(
    title: str, columns: Columns, rows: Sequence[tuple[str, Figures]], dtypes: Sequence[str] = ()
) -> str:
    used = {key: column for key, column in columns.items() if any(key in row.values for _, row in rows)}
    cells = [
        [name, *(_cell(row, key, spec) for key, (_, spec) in used.items()), *dtypes[n : n + 1]]
        for n, (name, row) in enumerate(rows)
    ]
    return table([title, *(heading for heading, _ in used.values()), *["computed in"] * bool(dtypes)], cells)


def _cell(row: Figures, key: str, spec: str) -> str:
    if (value := row.values.get(key)) is None:
        return ""
    margin = max((abs(end - value) for end in row.intervals.get(key, ())), default=0)
    return format(value, spec) + (f" ±{margin:{spec}}".removesuffix("%") if 0 < margin < 1e9 else "")


def _protocol(protocol: dict[str, Any], result: dict[str, Any], shown: Callable[[str], str]) -> str:
    scored = f"Scored {result['tokens']:,} tokens in {result['windows']:,} windows: {protocol['scored']}."
    if protocol["task"] == "replies":
        return scored
    stride = f", stride {protocol['stride']:,}" if protocol["stride"] else ""
    limit = f", up to {protocol['max_tokens']:,} tokens" if "max_tokens" in protocol else ""
    data = " ".join(map(shown, protocol["data"]))
    return (
        f"Task {protocol['task']} on {data} (split: {protocol['split']}{limit}).\n"
        f"Joiner: {protocol['joiner']}. BOS: {protocol['bos']}. Window {protocol['window']:,}{stride}.\n"
        f"{scored}"
    )
