"""The coordinator's own module: built, and evaluated after a round."""

import logging

import torch

from fedsieve_common.config.schema import Config
from fedsieve_common.model.binding import Binding
from fedsieve_common.model.building import build_model
from fedsieve_common.model.objective import as_metrics, evaluate
from fedsieve_common.model.saving import load_weights
from fedsieve_common.model.user_code import seed_generators, user_code
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Task
from fedsieve_server.rounds.trusted_samples import load_samples
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.manifest import Manifest

log = logging.getLogger("fedsieve")


class GlobalModel:
    def __init__(self, task: Task, config: Config) -> None:
        self._task = task
        self._config = config
        self.module = build_model(task, config.seed, config.device)
        if config.start_from:
            load_weights(self.module, config.start_from)
        self.binding = Binding(self.module, config.for_workers())
        self.frozen_digest = self.binding.frozen_digest()
        self.torch_version: str | None = str(torch.__version__)
        self.trusted_samples, self._test_samples = load_samples(task, config, self.binding)

    def restore_frozen(self, folder: RunFolder) -> None:
        """Takes the frozen tensors from the run's saved model if another torch built them: its draws may differ."""
        if not (folder.manifest.exists() and folder.model.exists()):
            return
        stored = Manifest.read(folder)
        if stored.torch_version == self.torch_version or stored.layout != list(self.binding.layout.entries):
            return
        if stored.frozen_digest != self.frozen_digest:
            load_weights(self.module, folder.model)
            self.frozen_digest, self.torch_version = self.binding.frozen_digest(), stored.torch_version
            log.info("The run began under another torch, so its frozen tensors are read from %s", folder.model)

    @property
    def evaluates(self) -> bool:
        return self._task.evaluate is not None or self._test_samples is not None

    def evaluate(self) -> dict[str, float]:
        self.binding.load()
        seed_generators(derive_seed(self._config.seed, "evaluation"))
        with user_code("Evaluation"):
            if self._task.evaluate:
                with torch.no_grad():
                    return as_metrics(self._task.evaluate(self.module.eval()), "evaluate()")
            assert self._test_samples is not None
            batch_size = self._config.training.batch_size
            return evaluate(self._task, self.module, self._test_samples, batch_size, self.binding.device)
