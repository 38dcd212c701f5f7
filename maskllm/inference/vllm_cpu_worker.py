"""vLLM's worker for CPUs, mended so that a seeded request cannot end the engine. Only vLLM imports this."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):  # type: ignore[misc]
    def sample_tokens(self, grammar_output: Any) -> Any:
        """vLLM samples after each part of a prompt, and then rewinds the generator, as only a GPU's can."""
        if self.use_v2_model_runner:  # it keeps no generators
            return super().sample_tokens(grammar_output)
        seeded, unfinished = self.model_runner.input_batch.generators, self.model_runner.discard_request_mask
        aside = {row: seeded.pop(row) for row in list(seeded) if unfinished.np[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            seeded.update(aside)
