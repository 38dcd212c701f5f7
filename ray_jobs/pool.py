"""Numbered pieces of model work on Ray Data: each actor loads a model once, and results come in order."""

import logging
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import ray
import ray.data

from maskllm.errors import UserError
from ray_jobs.cluster import resources

T = TypeVar("T")
log = logging.getLogger(__name__)

RESTARTS = 2  # of the actors, if one dies, with no result in between
_GO_ON = "What is finished is kept, and the same command goes on from there."


def in_order(
    start: Callable[[], Callable[[int], T]],
    items: Sequence[int],
    request: resources.Request,
    wait: float,
    sharing: int = 1,
) -> Generator[T, None, None]:
    """Each actor calls `start` for the function that does an item. The first is given `wait` seconds.

    `sharing` actors hold what one group of the request's workers would.
    """
    size = request.together
    resources.place(resources.Request(size, 1, request.gpu, size), wait)  # Ray Data would wait in silence
    room = sum(request.room(node) // size for node in resources.nodes().values())
    actors = sharing * max(1, min(request.workers // size, room))
    starter = ray.put(start)

    class Actor:
        work: Callable[[int], T] | None = None

        def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
            try:  # started here, since an error in a constructor would reach the user as a traceback
                self.work = work = self.work or ray.get(starter)()
                return {"result": pickle.dumps(work(int(row["item"])))}
            except UserError as error:
                return {"result": pickle.dumps(error)}
            except Exception as error:  # an engine can raise anything, and Ray would bury it in a traceback
                log.exception("A worker failed.")
                cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
                return {"result": pickle.dumps(UserError(f"A worker failed with {cause}. {_GO_ON}"))}

    each = {"num_cpus": size * request.cpus / sharing, "num_gpus": size * request.gpu / sharing}
    done = crashes = 0
    while done < len(items):
        try:
            for cell in _mapped(Actor, items[done:], actors, each):
                if isinstance(result := pickle.loads(cell), UserError):
                    raise result
                done, crashes = done + 1, 0
                yield result
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            if (crashes := crashes + 1) > RESTARTS:
                raise UserError(
                    f"A worker's process crashed or was killed {crashes} times, most often for lack of "
                    f"memory. Use fewer --workers, or larger machines. {_GO_ON}"
                ) from error
            log.warning("A worker's process crashed or was killed. The unfinished work starts again.")


def _mapped(actor: type, items: Sequence[int], actors: int, each: dict[str, Any]) -> Iterator[bytes]:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # what it logs as an error, it also raises
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    # Ray deprecates the limits on restarts, and has no others yet.
    with (
        ray.data.DataContext.current(context),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        results = ray.data.from_items(list(items), override_num_blocks=len(items)).map(
            actor,
            # One task at a time, so that no GPU queues an item while another has none.
            compute=ray.data.ActorPoolStrategy(
                min_size=1, max_size=actors, initial_size=actors, max_tasks_in_flight_per_actor=1
            ),
            max_restarts=0,  # with any other number, Ray prints an error about Ray Data's own arguments
            **each,
        )
    for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from (cell.as_py() for cell in block["result"])
