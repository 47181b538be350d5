"""Numbered places in device memory that can be shared, named, and kept after their last user has left."""

from collections import Counter, OrderedDict


class Pool:
    """A place with a name and no user is idle. It is taken back when no other is free, least recently used first."""

    def __init__(self, places: range) -> None:
        self.places = places
        self.free = list(reversed(places))
        self.idle: OrderedDict[int, None] = OrderedDict()
        self._users: Counter[int] = Counter()
        self._named: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    @property
    def used(self) -> int:
        return len(self.places) - self.available

    def take(self) -> int:
        """A place to write to."""
        if not self.free:
            self.forget(self._names[next(iter(self.idle))])
        return self.share(self.free.pop())

    def share(self, place: int) -> int:
        self.idle.pop(place, None)
        self._users[place] += 1
        return place

    def give_back(self, place: int) -> None:
        self._users[place] -= 1
        if self._users[place]:
            return
        if place in self._names:
            self.idle[place] = None
        else:
            self.free.append(place)

    def find(self, name: bytes) -> int | None:
        return self._named.get(name)

    def name(self, place: int, name: bytes) -> None:
        """Name a place that is in use. An older copy of the same contents loses the name."""
        self.forget(name)
        self._named[name], self._names[place] = place, name

    def forget(self, name: bytes) -> None:
        if (place := self._named.pop(name, None)) is not None:
            del self._names[place]
            if place in self.idle:
                del self.idle[place]
                self.free.append(place)

    def forget_all(self) -> None:
        for name in list(self._named):
            self.forget(name)
