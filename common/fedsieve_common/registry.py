"""The codecs, detectors and attacks that a config can name.

Each table maps a name to `module:attribute`, as an entry point does, so a name is checked without importing its code.
Other packages add to a table through its entry-point group: see docs/extending.md.
"""

from collections.abc import Iterator
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from pydantic_core import PydanticKnownError

from fedsieve_common.errors import ConfigError


class Registry:
    """One table of names. A built-in name hides an installed package's."""

    def __init__(self, group: str, built_in: dict[str, str]) -> None:
        self._group = group
        self._built_in = built_in

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets())

    def __getitem__(self, name: str) -> Any:
        """The object that `name` stands for, imported if need be."""
        target = self._built_in.get(name) or self._targets()[name]
        try:
            return resolve_name(target)
        except (ImportError, AttributeError) as error:
            raise ConfigError(f"{name} is entered in {self._group} as {target}, which does not load: {error}") from None

    def checked(self, name: str) -> str:
        """A pydantic validator, which refuses an unknown name as a `Literal` would."""
        if name not in self._built_in and name not in self._targets():
            *others, last = map(repr, self)
            raise PydanticKnownError("literal_error", {"expected": f"{', '.join(others)} or {last}"})
        return name

    def _targets(self) -> dict[str, str]:
        installed = {entry.name: entry.value for entry in entry_points(group=self._group)}
        return self._built_in | installed | self._built_in


CODECS = Registry(
    "fedsieve.codecs",
    {
        "subspace": "fedsieve_common.codecs.subspace:subspace_codec",
        "sketch": "fedsieve_common.codecs.sketch:sketch_codec",
        "mask": "fedsieve_common.codecs.mask:mask_codec",
        "low-rank": "fedsieve_common.codecs.low_rank:low_rank_codec",
        "none": "fedsieve_common.codecs.dense:dense_codec",
    },
)
DETECTORS = Registry(
    "fedsieve.detectors",
    {
        "bymi-pooled": "fedsieve_server.detection.pooled:BymiPooled",
        "bymi-geom": "fedsieve_server.detection.published:BymiGeom",
        "bymi-filter": "fedsieve_server.detection.published:BymiFilter",
        "bymi-filter+": "fedsieve_server.detection.published:BymiFilterPlus",
        "rmdp-bh": "fedsieve_server.detection.baselines:RmdpBh",
        "krum": "fedsieve_server.detection.baselines:Krum",
        "multi-krum": "fedsieve_server.detection.baselines:MultiKrum",
        "faba": "fedsieve_server.detection.baselines:Faba",
        "median": "fedsieve_server.detection.baselines:Median",
        "trimmed-mean": "fedsieve_server.detection.baselines:TrimmedMean",
        "geometric-median": "fedsieve_server.detection.baselines:GeometricMedian",
        "none": "fedsieve_server.detection.interface:FedAvg",
    },
)
ATTACKS = Registry(
    "fedsieve.attacks",
    {
        "label-flip": "fedsieve.attacks.data_poisoning:label_flip",
        "shifted-inputs": "fedsieve.attacks.data_poisoning:shifted_inputs",
        "backdoor": "fedsieve.attacks.data_poisoning:backdoor",
        "diligent-backdoor": "fedsieve.attacks.data_poisoning:diligent_backdoor",
        "sign-flip": "fedsieve.attacks.model_poisoning:sign_flip",
        "scale": "fedsieve.attacks.model_poisoning:scale",
        "noise": "fedsieve.attacks.model_poisoning:noise",
        "mirror": "fedsieve.attacks.model_poisoning:mirror",
        "on-off": "fedsieve.attacks.model_poisoning:on_off",
        "free-rider": "fedsieve.attacks.model_poisoning:free_rider",
        "padding": "fedsieve.attacks.model_poisoning:padding",
        "ipm": "fedsieve.attacks.omniscient:ipm",
        "alie": "fedsieve.attacks.omniscient:alie",
        "random-gradient": "fedsieve.attacks.omniscient:random_gradient",
        "pad": "fedsieve.attacks.omniscient:pad",
        "framing": "fedsieve.attacks.omniscient:framing",
        "stealth": "fedsieve.attacks.adaptive:stealth",
        "one-tensor": "fedsieve.attacks.adaptive:one_tensor",
    },
)
