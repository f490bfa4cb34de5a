"""A caller that is interrupted may give up the folder's lock, so its helpers must have stopped."""

import signal
import threading
import time

import pytest

from steadyrun._threads import in_threads


def test_no_work_outlives_a_caller_that_gets_ctrl_c_twice():
    main, begun, ended = threading.main_thread(), threading.Barrier(2), []

    def work(item):
        begun.wait(60)
        if threading.current_thread() is not main:
            for _ in range(2):
                time.sleep(0.05)  # so that the caller is waiting for this thread
                signal.pthread_kill(main.ident, signal.SIGINT)
            time.sleep(0.05)
            ended.append(item)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_threads(work, ["a", "b"])
        assert len(ended) == 1
    finally:
        signal.signal(signal.SIGINT, before)
