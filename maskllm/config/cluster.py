"""Options for Ray."""

from dataclasses import dataclass

from maskllm.config.schema import Options, option


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    address: str = option(
        "", "The Ray cluster to join, as HOST:PORT or auto. Default: RAY_ADDRESS, or else a private Ray."
    )


@dataclass(frozen=True, kw_only=True)
class JobOptions(ClusterOptions):
    """How a training job holds its place on the cluster."""

    cpus_per_worker: float | None = option(
        None, "CPUs reserved for each worker. Default: 1, or on a machine alone an equal share.", minimum=0.01
    )
    wait_for_resources: float = option(
        0.0, "Seconds to wait for an autoscaler to add nodes, at the start and after losing one.", minimum=0
    )
    max_restarts: int = option(
        3, "How often in a row training restarts after a fault without getting any further.", minimum=0
    )
    hang_minutes: float = option(
        10.0, "Restart the workers when none of them has moved on for this long. 0 waits for ever.", minimum=0
    )
    wandb_project: str = option("", "Also send the metrics to this Weights & Biases project.")


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(Options):
    """`doctor` alone gives these names this meaning, so `Config` does not inherit this section."""

    address: str = option("", "Also try every node of this Ray cluster, given as HOST:PORT or auto.")
    out: str = option("", "With --address: a folder that every node must be able to read and write.")
