import threading
import time

from bridge.runtime.watchdog import Watchdog


class Result:
    def __init__(self, seconds):
        self.due = time.monotonic() + seconds

    def is_ready(self):
        return time.monotonic() > self.due


def test_a_long_queue_is_not_a_long_program():
    overdue = threading.Event()
    launch = Watchdog(1, overdue.set).timed(lambda seconds: [Result(seconds)])
    for position in range(1, 8):
        launch(0.2 * position)
    assert not overdue.wait(1.6)
    launch(60)
    assert overdue.wait(10)


def test_a_program_that_runs_in_its_caller_is_timed():
    overdue = threading.Event()
    Watchdog(0.1, overdue.set).timed(lambda: overdue.wait(10) and [])()
    assert overdue.is_set()
