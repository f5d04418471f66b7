"""Any number of rounds in a bounded number of equal spans."""

from typing import Protocol, Self


class Mergeable(Protocol):
    def merged(self, later: Self) -> Self:
        """A new value for both; neither is changed."""


class Spans[Span: Mergeable]:
    """A list whose items each cover `width` rounds, except that the last may cover fewer."""

    def __init__(self) -> None:
        self.items: list[Span] = []
        self.width = 1
        self.rounds = 0

    def add(self, one_round: Span, most: int) -> None:
        if self.rounds % self.width:
            self.items[-1] = self.items[-1].merged(one_round)
        else:
            self.items.append(one_round)
        self.rounds += 1
        while len(self.items) > most:
            odd_one = self.items[-1:] if len(self.items) % 2 else []
            pairs = zip(self.items[::2], self.items[1::2], strict=False)
            self.items = [earlier.merged(later) for earlier, later in pairs] + odd_one
            self.width *= 2

    @property
    def ends(self) -> list[int]:
        """The last round of each item."""
        return [min(self.rounds, (index + 1) * self.width) for index in range(len(self.items))]
