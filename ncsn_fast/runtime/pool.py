"""A bounded cache of programs, each lent to one caller at a time."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from ncsn_fast.compiler.plan import Plan
from ncsn_fast.runtime.captured import CapturedProgram, Work

MAX_IDLE = 8
MAX_IDLE_BYTES = 4 * 2**30


class Pool:
    def __init__(self) -> None:
        self.idle: list[tuple[Work, CapturedProgram]] = []  # the most recently used last
        self.lock = threading.Lock()

    def take(self, key: Work) -> CapturedProgram | None:
        with self.lock:
            for position in reversed(range(len(self.idle))):
                if self.idle[position][0] == key:
                    return self.idle.pop(position)[1]
        return None

    @contextmanager
    def lease(self, key: Work, build: Callable[[], CapturedProgram]) -> Iterator[CapturedProgram]:
        """Lend an idle program or a new one, and put it back in the pool afterwards.

        After an exception it is not put back, since it may still be running.
        """
        item = self.take(key) or build()
        yield item
        with self.lock:
            self.idle.append((key, item))
            while len(self.idle) > MAX_IDLE or (len(self.idle) > 1 and self.bytes > MAX_IDLE_BYTES):
                del self.idle[0]

    @property
    def bytes(self) -> int:
        return sum(item.program.working_bytes for _, item in self.idle)

    def keep_only(self, plans: Collection[Plan]) -> None:
        with self.lock:
            self.idle = [(work, item) for work, item in self.idle if work.plan in plans]

    def clear(self) -> None:
        with self.lock:
            self.idle.clear()
