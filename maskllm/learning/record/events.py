"""What a run says about itself as it goes."""

from dataclasses import dataclass
from typing import Any

from maskllm.io.progress import progress_bar


@dataclass(frozen=True)
class Event:
    step: int
    steps: int
    loss: float  # the mean since the last event; at step 0, which trains nothing, it is 0
    changed: float  # the share of groups whose best pattern is not the prior's, from a sample
    tokens_per_second: float
    seconds_left: float
    temperature: float
    scale: float
    learning_rate: float
    validation_loss: float | None = None  # next-token loss of the hard mask; at step 0, of the prior
    validation_score: float | None = None  # its mean score on the task, from 0 to 1
    churn: float | None = None  # the share whose best pattern changed since the last event
    hardness: float | None = None  # the likeliest pattern's mean probability, before noise; 1 is a hard mask
    logit_mean: float | None = None
    logit_spread: float | None = None


class ProgressDisplay:
    """Draws events as a progress bar."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, event: Event) -> None:
        if self._bar is None:
            layout = "learning {percentage:3.0f}%|{bar}| {n}/{total}{postfix}"
            self._bar = progress_bar(total=event.steps, initial=event.step, bar_format=layout, miniters=0)
        if event.step:
            left = self._bar.format_interval(event.seconds_left)
            self._bar.set_postfix_str(
                f"loss {event.loss:.3f}, {event.changed:.1%} changed, "
                f"{event.tokens_per_second:,.0f} tokens/s, {left} left",
                refresh=False,
            )
        self._bar.update(event.step - self._bar.n)
        if event.step == event.steps:
            self.close()

    def close(self) -> None:
        """Left open, the bar would draw itself once more, after an error's message."""
        if self._bar is not None:
            self._bar.close()
