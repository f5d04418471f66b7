"""What measuring the cost of compression adds to a site's round."""

from functools import partial
from pathlib import Path

from benchmarks.compression.accuracy import CASES
from benchmarks.compression.models import TASKS
from benchmarks.rig.tables import publish, seconds
from benchmarks.rig.timing import seconds_a_call
from fedsieve.tasks.loading import find_task
from fedsieve_client.training import Trainer, fit
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.schema import Config
from fedsieve_common.messages import Job
from fedsieve_common.model.objective import noise_cost
from fedsieve_server.rounds.rate_control import RateControl

ROUNDS = 100
SETTINGS = {
    "Fashion-MNIST MLP": {"task": "fashion-mnist", "workers": 8},
    "Fashion-MNIST CNN": {"task": "fashion-mnist-cnn", "workers": 8},
    **{name: CASES[name] for name in ("Fashion-MNIST MLP of 1.07M", "LSTM, Adam", "Recommender, Adam")},
}


def row(name: str, path: Path | None = None) -> list[str]:
    config = Config.model_validate(SETTINGS[name] | {"rounds": ROUNDS})
    settings = config.for_workers()
    task = TASKS[config.task](settings, path) if config.task in TASKS else find_task(config.task, path)(settings)
    trainer = Trainer(task, settings)
    state, plan, binding = trainer.load_site(0), trainer.replica.plan, trainer.binding
    control = RateControl(trainer.codec.rate, trainer.layout.shapes, trainer.replica.weights, config.training)
    measures = sum(bool(control.trial_noise(number, plan, None)) for number in range(1, ROUNDS + 1))

    def measure() -> None:
        binding.load()
        (batch,) = state.samples.batches([range(config.training.batch_size)], binding.device)
        noise_cost(task, binding, batch, 1e-6, 0)

    whole, once = seconds_a_call(partial(fit, trainer, Job(1, RoundKey(1, plan), 1, 1), state)), seconds_a_call(measure)
    return [name, seconds(whole), seconds(once), str(measures), f"{measures * once / (ROUNDS * whole):.1%}"]


def main() -> None:
    header = ["Task", "A site's round", "One measure", f"Measures in {ROUNDS} rounds", "Added"]
    publish("measuring", header, [row(name) for name in SETTINGS])
