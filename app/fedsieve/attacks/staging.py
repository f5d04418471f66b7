"""Chooses the Byzantine sites, and wraps an attack as their `LocalUpdate`."""

from collections.abc import Iterable
from functools import cache

from pydantic import ValidationError

from fedsieve.attacks.context import AttackContext, AttackMethod, Coalition
from fedsieve_client.site_state import SiteState
from fedsieve_client.training import LocalUpdate, Trainer
from fedsieve_common.config.loading import explain
from fedsieve_common.config.schema import Attack
from fedsieve_common.errors import ConfigError
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Delta
from fedsieve_common.registry import ATTACKS
from fedsieve_common.seeds import derive_seed


def byzantine_sites(attack: Attack | None, workers: int, seed: int) -> frozenset[int]:
    """The attackers' site indices, drawn from the seed. Those of a smaller attack are among those of a larger one."""
    if attack is None:
        return frozenset()
    return frozenset(sorted(range(workers), key=lambda index: derive_seed(seed, "byzantine", index))[: attack.workers])


def stage_attack(settings: Attack) -> LocalUpdate:
    """One staged attack serves every Byzantine site of a process."""
    method: AttackMethod = ATTACKS[settings.kind]
    strength = settings.strength or method.strength or 1.0
    # Under `join`, the run's size and seed are known only once the worker has connected.
    coalition = cache(lambda workers, seed: Coalition(byzantine_sites(settings, workers, seed), workers, seed))

    def local_update(trainer: Trainer, job: Job, state: SiteState) -> Iterable[Delta]:
        attackers = coalition(state.site.count, trainer.settings.seed)
        return method.run(AttackContext(trainer, job, state, attackers, strength, settings.disguise))

    return local_update


def stage_attack_named(kind: str) -> LocalUpdate:
    """The attack of `join --attack KIND`."""
    try:
        return stage_attack(Attack(kind=kind))
    except ValidationError as error:
        raise ConfigError(f"--attack: {explain(error, Attack)[0]}") from None
