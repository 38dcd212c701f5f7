"""How fast vLLM serves a model on one GPU, estimated from its shapes. docs/when-to-use.md has the method."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from maskllm.config.export import PACKED_FORMATS, FormatOptions
from maskllm.config.plan import PROMPT_TOKENS, REPLY_TOKENS
from maskllm.inference.vllm_settings import GRAPH_TOKENS
from maskllm.model.attention_sizes import attention_spans, cached_values, common_heads, common_key_value_heads
from maskllm.model.layers import Layer, decoder_blocks, prunable_layers
from maskllm.packed.choice import choose
from maskllm.packed.spec import fused_set

GPU = "H200"
BATCHES = (1, 64)  # requests at once. The last stands for a busy server
LEAST_GAIN = 1.1  # in speed or size, for which a sparse model is worth more than a quantised one

# docs/kernels.md names the timings that these are fitted to, and those that test them.
BYTES_A_SECOND, CACHE_BYTES_A_SECOND = 4.1e12, 2.5e12
# For each format: the bits that its time for a weight amounts to at that speed, operations a second under
# lasting load, and the seconds of a product of no size.
KERNELS = {
    "dense": (16, 570e12, 5e-6),
    "fp8": (8.2, 990e12, 6.2e-6),
    "int4": (8, 670e12, 5e-6),
    "packed": (9, 900e12, 5e-6),
    "packed-fp8": (4.8, 830e12, 5e-6),
    "packed-fp8-dynamic": (4.8, 1460e12, 5e-6),
    "packed-int4": (3.25, 950e12, 5.5e-6),
}
ATTENTION_OPERATIONS = 600e12
BLOCK_SECONDS = 20e-6  # whatever its size
OUTPUT_BYTES = 6  # moved for each output of a product, by the norms and activations that follow
EXPERT_CALLS = 4  # the router, its choice, and two products
DENSE_EXPERTS = 1.12  # the time of vLLM's grouped kernels, over that of plain ones
# The engine's Python runs beside the GPU, for a step and for each request in it.
HOST_STEP_SECONDS, HOST_REQUEST_SECONDS = 2e-3, 27e-6
# A step with a prompt has a CUDA graph for each block, or none if it is too long. Python then takes so many
# seconds for a block, and so many more for each of our products.
PIECEWISE_SECONDS, EAGER_SECONDS = (135e-6, 15e-6), (470e-6, 45e-6)


class Load(NamedTuple):
    """The mean request."""

    prompt_tokens: int = PROMPT_TOKENS
    reply_tokens: int = REPLY_TOKENS

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], reply_lengths: Sequence[int]) -> "Load":
        """vLLM reads an opening that all prompts share only once."""
        first, last = min(map(tuple, prompts)), max(map(tuple, prompts))
        shared = next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), 0)
        return cls(max(round(fmean(map(len, prompts))) - shared, 1), max(round(fmean(reply_lengths)), 1))

    def __str__(self) -> str:
        return f"prompts of {self.prompt_tokens:,} tokens and replies of {self.reply_tokens:,}"


class Product(NamedTuple):
    """What vLLM multiplies in one go: a layer, layers that vLLM joins, or all of a block's experts."""

    format: str
    weights: int
    share: float = 1.0  # of the weights, that one token meets

    def seconds(self, tokens: float) -> float:
        bits, operations, fixed = KERNELS[self.format]
        read = self.weights * (1 - (1 - self.share) ** tokens) * bits / 8 / BYTES_A_SECOND
        # Reading and multiplying overlap, but not wholly.
        work = math.hypot(read, 2 * self.weights * self.share * tokens / operations)
        if self.share == 1:
            return fixed + work
        return EXPERT_CALLS * fixed + work * (1 if self.format in PACKED_FORMATS else DENSE_EXPERTS)


class Estimate:
    """Speeds of one model, which needs no weights, under a steady load."""

    def __init__(self, model: Any, load: Load, options: FormatOptions) -> None:
        self.model, self.options, embedding = model, options, model.get_input_embeddings().weight
        config, self.load, self.blocks = model.config.get_text_config(), load, len(decoder_blocks(model))
        self.layers = [(layer, _share(model, layer)) for layer in prunable_layers(model)]
        self.outputs = sum(layer.weight.numel() / layer.inputs * share for layer, share in self.layers)
        tied = getattr(model.get_output_embeddings(), "weight", None) is embedding  # and so never rounded
        self.head = Product("fp8" if options.fp8_head and not tied else "dense", embedding.numel())
        self.cached = cached_values(config)
        self.queries_a_key = common_heads(config) / common_key_value_heads(config)
        self.spans = attention_spans(config)

    def products(self, format: str, pruned: Sequence[Layer] = ()) -> Counter[Product]:
        """Of a dense format, or of an export in which the `pruned` layers are 2:4."""
        stored = {layer.name: "dense" if format == "hf" else format for layer, _ in self.layers}
        if format in PACKED_FORMATS:
            chosen = choose(self.model, pruned, self.options.section(FormatOptions, format=format)).formats
            stored = {name: chosen[name].name if name in chosen else "dense" for name in stored}
        weights = Counter[tuple[str, str, float]]()
        for layer, share in self.layers:
            call = re.sub(r"\.experts\..*", ".experts", fused_set(layer.name)[0])
            weights[call, stored[layer.name], share] += layer.weight.numel()
        return Counter(Product(own, count, share) for (_, own, share), count in weights.items())

    def speedups(self, products: Counter[Product], batches: Sequence[int] = BATCHES) -> list[float]:
        """Over dense FP8."""
        peer = self.products("fp8")
        return [self.token_seconds(peer, batch) / self.token_seconds(products, batch) for batch in batches]

    def token_seconds(self, products: Counter[Product], batch: int) -> float:
        """For each token of the replies, with `batch` requests running. Reading their prompts is counted."""
        host = HOST_STEP_SECONDS + HOST_REQUEST_SECONDS * batch
        mixed = 1 - (1 - 1 / self.load.reply_tokens) ** batch  # the share of steps that hold a prompt
        prompts = batch / self.load.reply_tokens / mixed
        launches = self._launch_seconds(products, batch + prompts * (self.load.prompt_tokens - 1))
        reading = max(self.step_seconds(products, batch, prompts), host + launches)
        return (mixed * reading + (1 - mixed) * max(self.step_seconds(products, batch), host)) / batch

    def step_seconds(self, products: Counter[Product], batch: int, prompts: float = 0) -> float:
        """The GPU's time for a step in which `prompts` of the `batch` requests are new."""
        prompt, reply = self.load
        read, decoded = prompts * prompt, batch - prompts
        cached = 2 * self.cached * self._seen(prompt + reply / 2) * decoded
        attended = 2 * self.cached * self.queries_a_key * self._seen(prompt / 2) * read
        return (
            sum(count * product.seconds(read + decoded) for product, count in products.items())
            + self.head.seconds(batch)
            + self.blocks * BLOCK_SECONDS
            + OUTPUT_BYTES * self.outputs * (read + decoded) / BYTES_A_SECOND
            + cached / CACHE_BYTES_A_SECOND
            + attended / ATTENTION_OPERATIONS
        )

    def _launch_seconds(self, products: Counter[Product], tokens: float) -> float:
        a_block, a_product = PIECEWISE_SECONDS if tokens <= GRAPH_TOKENS else EAGER_SECONDS
        packed = sum(count for product, count in products.items() if product.format in PACKED_FORMATS)
        return self.blocks * a_block + packed * a_product

    def _seen(self, context: float) -> float:
        return fmean(min(context, span) for span in self.spans)


def basis(load: Load) -> str:
    return f"vLLM on one {GPU}, with {load}"


def in_words(speedup: float) -> str:
    gain = "" if speedup >= LEAST_GAIN else ", which is no real gain" if speedup >= 1 else ", which is slower"
    return f"{speedup:.2f} times the speed of dense FP8{gain}"


def _share(model: Any, layer: Layer) -> float:
    listed = re.match(r"(.*experts)\.\d+\.", layer.name)
    experts = len(model.get_submodule(listed[1])) if listed else math.prod(layer.weight.shape[:-2])
    routed = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    return min(routed / experts, 1.0)
