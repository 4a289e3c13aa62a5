"""A bounded cache of objects that own device buffers, each lent to one caller at a time."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from ncsn_fast.backends.interface import Program

MAX_IDLE = 8
MAX_IDLE_BYTES = 4 * 2**30


class OwnsProgram(Protocol):
    program: Program


Item = TypeVar("Item", bound=OwnsProgram)


class Pool:
    def __init__(self) -> None:
        self.idle: list[tuple[Hashable, Any]] = []  # the most recently used last
        self.lock = threading.Lock()

    def take(self, key: Hashable) -> Any | None:
        with self.lock:
            for position in reversed(range(len(self.idle))):
                if self.idle[position][0] == key:
                    return self.idle.pop(position)[1]
        return None

    @contextmanager
    def lease(self, key: Hashable, build: Callable[[], Item]) -> Iterator[Item]:
        """An item that an exception interrupts may still be running, so it is not kept."""
        item = self.take(key) or build()
        yield item
        with self.lock:
            self.idle.append((key, item))
            while len(self.idle) > MAX_IDLE or (len(self.idle) > 1 and self.bytes > MAX_IDLE_BYTES):
                del self.idle[0]

    @property
    def bytes(self) -> int:
        programs = (item.program for _, item in self.idle)
        return sum(program.working_bytes + 2 * program.x.nbytes for program in programs)

    def clear(self) -> None:
        with self.lock:
            self.idle.clear()
