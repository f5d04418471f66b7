"""The tactic behind each `attack.kind`, and who carries it out."""

from collections.abc import Iterable

from fedsieve.attacks import colluding, poisoned_data, stealth, tampering
from fedsieve.attacks.scouting import Plot
from fedsieve.attacks.turn import Tactic, Turn
from fedsieve_client.trainer import Conduct, Trainer
from fedsieve_common.config.attack import Attack
from fedsieve_common.messages import Job
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site

# Each with its default strength.
TACTICS: dict[str, tuple[Tactic, float]] = {
    "label-flip": (poisoned_data.label_flip, 1.0),
    "shifted-inputs": (poisoned_data.shifted_inputs, 1.0),
    "backdoor": (poisoned_data.backdoor, 1.0),
    "diligent-backdoor": (poisoned_data.diligent_backdoor, 5.0),
    "sign-flip": (tampering.sign_flip, 4.0),
    "scale": (tampering.scale, 10.0),
    "noise": (tampering.noise, 5.0),
    "mirror": (tampering.mirror, 4.0),
    "on-off": (tampering.on_off, 4.0),
    "free-rider": (tampering.free_rider, 1.0),
    "ipm": (colluding.ipm, 2.0),
    "alie": (colluding.alie, 1.5),
    "random-gradient": (colluding.random_gradient, 1.1),
    "pad": (colluding.pad, 1.5),
    "padding": (tampering.padding, 4.0),
    "framing": (colluding.framing, 1.0),
    "stealth": (stealth.stealth, 1.0),
    "one-tensor": (stealth.one_tensor, 1.0),
}


def byzantine_sites(attack: Attack | None, workers: int, seed: int) -> frozenset[int]:
    """Site indices, drawn from the seed. Those of a smaller attack are among those of a larger one."""
    if attack is None:
        return frozenset()
    return frozenset(sorted(range(workers), key=lambda index: derive_seed(seed, "byzantine", index))[: attack.workers])


def make_conduct(attack: Attack, workers: int, seed: int) -> Conduct:
    """One conduct serves every Byzantine site of a process."""
    tactic, default_strength = TACTICS[attack.kind]
    strength = default_strength if attack.strength is None else attack.strength
    plot = Plot(byzantine_sites(attack, workers, seed), workers, seed)

    def conduct(trainer: Trainer, site: Site, job: Job) -> Iterable[Delta]:
        return tactic(Turn(trainer, site, job, plot, strength, attack.disguise))

    return conduct
