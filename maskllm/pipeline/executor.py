"""An executor says where each stage of a run happens. `ray_jobs` has the one that uses Ray."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from maskllm.config import Config
from maskllm.config.settled import Settled
from maskllm.data.prepare import Preparation, Prepared
from maskllm.errors import UserError
from maskllm.generation.parts import Generation
from maskllm.io.generated import Generated
from maskllm.learning import Event
from maskllm.model.loading import pick_device
from maskllm.pipeline import training
from maskllm.pipeline.folder import Training
from maskllm.pipeline.inputs import Run, RunInputs
from maskllm.pipeline.needs import Needs
from maskllm.retrieval.embedding import Embedding

T = TypeVar("T")


class Executor(Protocol):
    """Each method does its stage in the caller's process, unless an executor has its own."""

    holds_model: bool = True  # whether this process has room for the weights, which a cluster's head has not

    def device(self, config: Config) -> str:
        """The kind that this executor's machines will use."""
        if config.workers > 1 or config.address:
            raise UserError(
                "This call works in one process, with no Ray. Leave out --workers and --address, or use the "
                "`maskllm run` command."
            )
        return pick_device(config).type

    def gpu_bytes(self, config: Config) -> int | None:
        """What a worker may take of its GPU, if it has one."""
        return training.gpu_bytes(config) if self.device(config) == "cuda" else None

    def start(self, config: Settled, needs: Needs) -> None:
        """Find the machines, and refuse a run that they cannot hold."""
        needs.check_disk()
        if config.device == "cuda":
            training.gpu_share(config)

    def generate(self, generation: Generation) -> Generated:
        return generation.run()

    def tokenise(self, preparation: Preparation) -> Prepared:
        return preparation.run()

    def embed(self, embedding: Embedding) -> None:
        embedding.run()

    def compute(self, work: Callable[[], T]) -> T:
        """Run work that needs cores and memory, and no GPU."""
        return work()

    def call(self, run: Run, stage: Callable[..., T], *arguments: Any) -> T:
        """Run a stage that needs one device."""
        return stage(*arguments)

    def learn(self, inputs: RunInputs, observe: Callable[[Event], None]) -> Training:
        outcome = training.learn(inputs, observe=observe)
        assert outcome
        return outcome

    def close(self) -> None:
        """After this, no other process writes to the run's folder."""
        return


class InProcess(Executor):
    """Runs every stage in the caller's process."""
