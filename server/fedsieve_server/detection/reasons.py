"""Why a worker was treated as it was, in words for the people who run its site."""

import math

from fedsieve_server.detection.evidence import Evidence

IDLE = "it has sent only empty updates, so it seems not to be training"
CANCELLING = "the two halves of its update are huge and cancel each other, which no training does"
NO_SAMPLES = (
    ". The coordinator has no trusted samples, so an honest site with unusual data would look the same. "
    "If this is one, list it in detection.trusted, or give the task reference_data"
)


def distant(times: float) -> str:
    return f"its update is {times:.3g} times as far from the others as a typical site's"


def reduced(weight: float, why: str) -> str:
    return f"it counted at {min(100 * weight, 99):.2g}% of its weight, because {why}"


def clipping(evidence: Evidence, row: int, limit: int) -> str:
    """Why a worker was clipped. `limit` is the row of `Evidence.shares` that bound it."""
    noisier = math.exp(evidence.records["noise_level"][row] / 2)
    return (
        distant(math.exp(evidence.means.level[row] / 2)),
        f"its updates are {noisier:.3g} times as noisy as those of the other sites, as happens with few samples",
        "it has kept pulling against the other sites, which are otherwise alike",
    )[limit]


def finding(evidence: Evidence, row: int, kind: int) -> str:
    """How a worker differs. `kind` is that of its highest score."""
    if evidence.idle[row]:
        return IDLE
    if evidence.cancelling[row]:
        return CANCELLING
    if kind == 0 and evidence.means.level[row] <= 0:
        return "its update is further from the others than sampling noise explains"
    return (
        distant(math.exp(evidence.means.level[row] / 2)),
        "its update departs from the others in step with another site's, too closely for chance",
        "its update pulls against the other sites' average",
    )[kind]


def dropped(why: str, harmful: bool, has_samples: bool) -> str:
    if why in (IDLE, CANCELLING):
        return why
    if not has_samples:
        return why + NO_SAMPLES
    if harmful:
        return f"{why}, and it makes the model worse on the coordinator's trusted samples"
    return f"{why}, and the coordinator's trusted samples do not show that it helps"


def cleared(why: str, share: float) -> str:
    return (
        f"{why}, but it helps on the coordinator's trusted samples; "
        f"the {share:.0%} of its difference that those samples bear out was counted"
    )


def tolerated(why: str, trusted: bool) -> str:
    return f"{why}, but {'it is listed as trusted' if trusted else 'honest sites differ as much'}; it counted in full"
