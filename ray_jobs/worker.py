"""What each Ray Train worker runs."""

from dataclasses import asdict, replace

import torch

from maskllm import learning, models
from maskllm.config import Config
from maskllm.errors import UserError
from ray_jobs import nodes, stages
from ray_jobs.relay import Finished, Relay
from ray_jobs.run_folder import RunFolder, Training, save_weights


def learn_on_rank(config: Config, needs: nodes.Needs, relay: Relay) -> None:
    """Learn from the newest checkpoint on. Rank 0 stores the mask, and sends the events and the outcome."""
    with relay.forwarding():
        try:
            nodes.check_here(needs)
            _learn(config, relay)
        except learning.Interrupted:
            return
        except UserError as error:
            if not isinstance(error, OSError):  # an object store that failed may work on the next attempt
                relay.send(error)
            raise  # so that Ray Train ends the ranks that wait for this one


def _learn(config: Config, relay: Relay) -> None:
    folder = RunFolder(config.out)
    learned = learning.learn(
        models.load_model(replace(config, dtype="auto")),  # mapped, so the ranks of a node share one copy
        stages.open_data(config),
        folder.load_prior(),
        config,
        distributed=True,
        checkpoints=folder.checkpoints,
        observe=relay.send,
        should_stop=relay.should_stop,
    )
    if learned is None:
        return
    with folder.mask.writing_file() as path:
        learned.mask.save(path)
    save_weights(learned.weights, folder.weights)
    on_gpu = config.device == "cuda"
    training = Training(
        history=[asdict(event) for event in learned.history],
        best_step=learned.best_step,
        tokens=learned.tokens,
        seconds=learned.seconds,
        workers=config.workers,
        gpus=config.workers if on_gpu else 0,
        device=torch.cuda.get_device_name() if on_gpu else "CPU",
        weights_changed=bool(learned.weights),
        notes=learned.notes,
    )
    relay.send(Finished(training))
