"""Options for reading text."""

import math
import re
from dataclasses import dataclass

from maskllm.config.common import SeedOptions
from maskllm.config.schema import Options, option
from maskllm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class WindowOptions(Options):
    seq_len: int | None = option(None, "Tokens in a window.", minimum=2)


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """What to read, and how."""

    data: tuple[str, ...] = option(
        (),
        "Files, folders, globs, object-store URLs, hub data sets (NAME[:CONFIG[:SPLIT]]), token stores or "
        "Megatron data sets. To blend sources, put a weight before each: 0.7 web 0.3 papers.",
    )
    text_field: str = option(
        "", "The field or column that holds the text, the chat or the target. Default: found by its name."
    )
    prompt_field: str = option("", "The field that holds a prompt, which is read but not scored.")
    encoding: str = option("", "The encoding of files that have no byte-order mark. Default: UTF-8.")
    skip_bad: bool = option(False, "Count broken records and truncated files, and go on.")
    max_tokens: int | None = option(
        None, "Read only this many tokens. A blend shares them out by weight.", minimum=1
    )

    def check(self) -> None:
        super().check()
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"--encoding {self.encoding} is not known. Give one such as utf-8, cp1252 or shift_jis."
            ) from None


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(Options):
    objective: str = option(
        "causal",
        "What the model was trained to do: predict every next token, continue a prefix that attends both "
        "ways, or fill in spans.",
        choices=("causal", "prefix", "span"),
    )
    noise_density: float = option(0.15, "With --objective span: the share of tokens to hide.", above=0)
    mean_span_length: float = option(3.0, "With --objective span: tokens in a hidden span.", minimum=1)

    def check(self) -> None:
        super().check()
        if self.noise_density >= 1:
            raise UserError(f"--noise-density is a share below 1, such as 0.15, not {self.noise_density:g}.")
        defaults = ObjectiveOptions.noise_density, ObjectiveOptions.mean_span_length
        if self.objective != "span" and (self.noise_density, self.mean_span_length) != defaults:
            raise UserError("--noise-density and --mean-span-length need --objective span. Add it.")


@dataclass(frozen=True, kw_only=True)
class DataOptions(TextOptions, WindowOptions, ObjectiveOptions, SeedOptions):
    split: tuple[str, ...] = option(
        (),
        "Shares of each source for training, validation and test, such as 98,1,1. "
        "Default: 5 % each for validation and test, up to about a million tokens, or --test-examples.",
    )
    test_examples: int | None = option(
        None,
        "Chats or pairs to hold out for the test, up to a third of them. Default: what --margin needs. "
        "0 holds out the end of each source, as for plain text.",
        minimum=0,
    )
    validation_data: tuple[str, ...] = option(
        (),
        "Held-out data of its own, in place of --split. Without --test-data, half of it is the test split.",
    )
    test_data: tuple[str, ...] = option((), "Data for the test split, beside --validation-data.")
    document_ends: str = option(
        "ignore",
        "Where documents meet in a window: ignore the join, skip the loss across it, or isolate the "
        "documents (no loss and no attention across it, and positions restart).",
        choices=("ignore", "skip-loss", "isolate"),
    )

    def check(self) -> None:
        super().check()
        if self.objective == "span" and self.document_ends != "ignore":
            raise UserError("--objective span takes each window as one text. Leave out --document-ends.")
        if self.test_data and not self.validation_data:
            raise UserError("--test-data needs --validation-data. Give both, or use --split.")
        if self.shares() and self.validation_data:
            raise UserError("--split and --validation-data both say what to hold out. Give one of them.")

    def shares(self) -> list[float] | None:
        """The three shares of --split, scaled to sum to 1."""
        if not self.split:
            return None
        text = ",".join(self.split)
        try:
            shares = [float(word) for word in re.split(r"[,/\s]+", text.strip(", "))]
        except ValueError:
            shares = []
        if not (1 <= len(shares) <= 3 and shares[0] > 0 and min(shares) >= 0 and math.isfinite(sum(shares))):
            raise UserError(
                f"--split {text} must be up to three shares, the first above 0. Write it as 98,1,1."
            )
        return [share / sum(shares) for share in [*shares, 0, 0][:3]]


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(Options):
    """`prepare` alone gives `workers` this meaning and default, so `Config` does not inherit this section."""

    workers: int = option(
        64, "The most processes to tokenise in. Each needs a CPU of the cluster.", minimum=1
    )
