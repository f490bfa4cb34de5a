"""A few threads for hashing, reading and writing, all of which release the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` on each item, in order. After an error no new item starts, and the error is raised.

    No work goes on once this has ended, even by Ctrl-C: the caller may then give up a lock. Not a
    ThreadPoolExecutor: the interpreter joins those at exit, and so would wait for a slow disk.
    """
    queue = list(enumerate(items))[::-1]
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def serve(busy: threading.Lock) -> None:
        with busy:
            while not errors:
                try:
                    index, item = queue.pop()
                except IndexError:
                    return
                try:
                    results[index] = work(item)
                except BaseException as error:
                    errors.append(error)

    # Locks, since a thread passes for ended once Ctrl-C has interrupted a join() on it.
    helpers = [threading.Lock() for _ in range(min(_THREADS, len(items)) - 1)]
    try:
        for busy in helpers:
            threading.Thread(target=serve, args=(busy,), daemon=True).start()
        serve(threading.Lock())
    except BaseException as error:
        errors.append(error)
    while helpers:
        try:
            with helpers[-1]:
                helpers.pop()
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
