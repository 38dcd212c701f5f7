"""The measured serving speeds that the report and `plan` quote. docs/kernels.md has the method."""

BENCHMARK = "decoding Llama-3-8B in vLLM on an H100, with 256 tokens of context"
BENCHMARK_WEIGHTS = 7.5e9  # that each token is multiplied by
BATCHES = (1, 64)
# Tokens a second at each of BATCHES, from benchmarks/vllm_speed.py.
TOKENS_PER_SECOND = {
    "dense": (163, 8896),
    "fp8": (248, 12_243),
    "int4": (292, 10_525),  # the faster of Marlin and Machete
    "packed": (253, 12_452),
    "packed-fp8": (341, 15_282),
    "packed-fp8-dynamic": (329, 14_704),
    "packed-int4": (407, 16_220),
}
MOST_GENERATED_A_SECOND = 100_000  # on one GPU, however small the model: SmolLM2-135M's rate
BYTES_A_SECOND = 3.0e12  # of an H100's memory, from benchmarks/mask_kernels.py


def speedups(format: str) -> tuple[float, ...]:
    """Times the dense model's speed, at each of BATCHES. Empty for a format that was not measured."""
    pairs = zip(TOKENS_PER_SECOND.get(format, ()), TOKENS_PER_SECOND["dense"], strict=False)
    return tuple(speed / dense for speed, dense in pairs)
