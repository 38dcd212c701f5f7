"""The serving speeds that the report and `plan` quote. docs/kernels.md has the method."""

BENCHMARK = "decoding Llama-3-8B in vLLM on an H200, with 256 tokens of context"
BENCHMARK_WEIGHTS = 7.5e9  # that each token is multiplied by
BATCHES = (1, 64)
# Tokens a second at each of BATCHES, from benchmarks/vllm_speed.py.
TOKENS_PER_SECOND = {
    "fp8": (300, 13_900),
    "int4": (313, 13_094),  # Humming, the fastest of vLLM's kernels
    "packed-fp8-dynamic": (395, 15_886),
    "packed-int4": (388, 16_075),
    # Calculated: a step of fp8, or for a packed format of packed-fp8-dynamic, plus the difference between
    # their products' times in benchmarks/sparse_linear.py.
    "dense": (212, 10_310),
    "packed": (300, 13_830),
    "packed-fp8": (368, 16_040),
}
MOST_GENERATED_A_SECOND = 100_000  # on one GPU, however small the model: SmolLM2-135M's rate
BYTES_A_SECOND = 3.0e12  # of an H100's memory, from benchmarks/mask_kernels.py


def speedups(format: str) -> tuple[float, ...]:
    """Times the dense model's speed, at each of BATCHES. Empty for a format that was not measured."""
    pairs = zip(TOKENS_PER_SECOND.get(format, ()), TOKENS_PER_SECOND["dense"], strict=False)
    return tuple(speed / dense for speed, dense in pairs)
