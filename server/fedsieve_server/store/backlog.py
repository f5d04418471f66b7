"""The latest steps, from which a worker that is behind catches up."""

from dataclasses import dataclass

from fedsieve_common.messages import Stamp, Step


@dataclass(frozen=True)
class Backlog:
    """Never changed in place, so connections can read it while a round is being committed."""

    base: Stamp  # the model before the first of `steps`
    snapshot_size: int
    steps: tuple[Step, ...] = ()
    size: int = 0

    @property
    def head(self) -> Stamp:
        return self.stamp_after(len(self.steps))

    def stamp_after(self, count: int) -> Stamp:
        if count == 0:
            return self.base
        step = self.steps[count - 1]
        return Stamp(step.round, step.digest, step.next_plan)

    def extended(self, step: Step) -> Backlog:
        """Keeps the last step, and as many before it as together are no larger than a snapshot."""
        size, dropped = self.size + step.size, 0
        while size > self.snapshot_size and dropped < len(self.steps):
            size -= self.steps[dropped].size
            dropped += 1
        return Backlog(self.stamp_after(dropped), self.snapshot_size, (*self.steps[dropped:], step), size)

    def since(self, round_number: int, digest: int) -> tuple[Step, ...] | None:
        """What a replica lacks; None if it needs a snapshot, being too far behind or not a model of this run."""
        had = round_number - self.base.round
        if 0 <= had <= len(self.steps) and self.stamp_after(had).digest == digest:
            return self.steps[had:]
        return None
