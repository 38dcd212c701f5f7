"""`maskllm eval`"""

from maskllm.config import Config
from maskllm.evaluation import Evaluation, evaluate
from maskllm.evaluation.compare import label
from maskllm.tables import table
from ray_jobs.commands import Result
from ray_jobs.dispatch import dispatch

COLUMNS = {
    "accuracy": ("accuracy", ".2%"),
    "last_token_accuracy": ("last token alone", ".2%"),
    "perplexity": ("perplexity", ",.2f"),
    "adjusted_perplexity": ("per word", ",.2f"),
    "loss": ("loss", ".4f"),
    "kl": ("KL", ".4f"),
    "agreement": ("top-1 agreement", ".2%"),
    "dtype": ("computed in", ""),
}


def main(config: Config) -> Result:
    done = dispatch(evaluate, config)
    others = {"results": done.results, "reference": done.reference, "failures": done.failures}
    text = _text(done, bool(config.threshold))
    return Result(done.results[0] | done.protocol | others, text, exit_code=1 if done.failures else 0)


def _text(done: Evaluation, judged: bool) -> str:
    first, protocol = done.results[0], done.protocol
    columns = {key: column for key, column in COLUMNS.items() if key in first}
    named = [(f"{done.reference['model']} (reference)", done.reference)] if done.reference else []
    named += [(label(result), result) for result in done.results]
    rows = [
        [name, *(format(result[key], spec) if key in result else "" for key, (_, spec) in columns.items())]
        for name, result in named
    ]
    stride = f", stride {protocol['stride']:,}" if protocol["stride"] else ""
    limit = f", up to {protocol['max_tokens']:,} tokens" if "max_tokens" in protocol else ""
    lines = [
        table(["model", *(title for title, _ in columns.values())], rows),
        "",
        f"Task {protocol['task']} on {' '.join(protocol['data'])} (split: {protocol['split']}{limit}).",
        f"Joiner: {protocol['joiner']}. BOS: {protocol['bos']}. Window {protocol['window']:,}{stride}.",
        f"Scored {first['tokens']:,} tokens in {first['windows']:,} windows: {protocol['scored']}.",
    ]
    if judged:
        lines += [f"FAILED {failure}." for failure in done.failures] or ["Every threshold is met."]
    return "\n".join(lines)
