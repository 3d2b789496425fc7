"""What is known of one router process's members, and so what to add and remove."""

from collections.abc import Set
from dataclasses import dataclass, field


@dataclass
class Ledger:
    # Everyone on the last list, ours or not.
    listed: set[str] = field(default_factory=set)
    # An add may have reached the router: until when it could still take effect.
    expected: dict[str, float] = field(default_factory=dict)
    # The part of those that the router is known to be working on.
    accepted: set[str] = field(default_factory=set)
    # Accepted once, and not listed in time.
    overdue: set[str] = field(default_factory=set)
    # A final removal may have reached the router.
    isolated: set[str] = field(default_factory=set)
    # The part of those that it is known to have reached.
    shunned: set[str] = field(default_factory=set)

    @property
    def usable(self) -> set[str]:
        """Those that are sure to get requests."""
        return self.listed - self.isolated

    @property
    def in_use(self) -> set[str]:
        """Those that may get requests."""
        return (self.listed - self.shunned) | self.expected.keys()

    def note_list(self, listed: set[str], now: float) -> None:
        self.listed = listed
        self.expected = {
            member: deadline
            for member, deadline in self.expected.items()
            if member not in listed and now < deadline
        }
        self.overdue = (self.overdue | (self.accepted - self.expected.keys())) - listed
        self.accepted &= self.expected.keys()
        self.isolated &= listed
        self.shunned &= listed


def changes(ledger: Ledger, wanted: Set[str], unwanted: Set[str]) -> tuple[list[str], list[str]]:
    """Whom to add, and then whom to remove."""
    on_their_way = wanted - ledger.listed
    to_add = sorted(on_their_way - ledger.accepted)
    # Only ours count as a successor: nothing shows whether anyone else's member is isolated.
    if on_their_way and not wanted & ledger.usable:
        return to_add, []
    return to_add, sorted((unwanted & ledger.listed) - ledger.shunned)
