"""All that a process needs in order to play some of the workers of a `run` or a `simulate`."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fedsieve.tasks.loading import find_task
from fedsieve_common.config.schema import Config, WorkerSettings
from fedsieve_common.errors import ConfigError
from fedsieve_common.task import Task
from fedsieve_common.text import name_list

if TYPE_CHECKING:
    from fedsieve_client.site_state import SiteFolder
    from fedsieve_client.training import LocalUpdate


def usable_cores() -> int:
    return os.process_cpu_count() or 1


@dataclass(frozen=True)
class RunSpec:
    """A run's config and task, in a form that can be sent to another process."""

    config: Config
    task: Task | None = None  # if it was given as an object, not named by the config
    site_states: Path = Path()  # where the sites of `run` and `simulate` keep their state
    cores: int = field(default_factory=usable_cores)

    @property
    def threads(self) -> int:
        """Torch's threads for each worker. It is the same under every transport, because torch's sums depend on it."""
        return max(1, self.cores // self.config.cohort_size)

    @cached_property
    def names(self) -> list[str]:
        return [f"worker-{site}" for site in range(self.config.workers)]

    def check_names(self) -> None:
        for key, names in (("detection.trusted", self.config.detection.trusted), ("weights", self.config.weights)):
            if unknown := sorted(set(names) - set(self.names)):
                raise ConfigError(
                    f"{key} names {name_list(unknown)}; here the workers are worker-0 to {self.names[-1]}"
                )

    def task_for(self, settings: WorkerSettings) -> Task:
        return find_task(self.task or self.config.task, self.config.data.path)(settings)

    def site_folder(self, index: int) -> SiteFolder:
        from fedsieve_client.site_state import SiteFolder

        return SiteFolder(self.site_states / str(index))

    def byzantine_sites(self) -> frozenset[int]:
        from fedsieve.attacks.staging import byzantine_sites

        return byzantine_sites(self.config.attack, self.config.workers, self.config.seed)

    def local_updates(self) -> list[LocalUpdate]:
        """How each site comes by its update: honestly, or by the staged attack."""
        from fedsieve.attacks.staging import stage_attack
        from fedsieve_client.training import Trainer

        config, byzantine = self.config, self.byzantine_sites()
        attack = stage_attack(config.attack) if config.attack else Trainer.train
        return [attack if site in byzantine else Trainer.train for site in range(config.workers)]
