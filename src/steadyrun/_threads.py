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

    Not a ThreadPoolExecutor: the interpreter joins those at exit, so a second Ctrl-C would wait
    for a slow disk.
    """
    queue = list(enumerate(items))[::-1]
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def serve() -> None:
        while not errors:
            try:
                index, item = queue.pop()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                errors.append(error)

    count = min(_THREADS, len(items)) - 1
    helpers = [threading.Thread(target=serve, daemon=True) for _ in range(count)]
    for helper in helpers:
        helper.start()
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
