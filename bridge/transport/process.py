"""The life of one process of `bridge serve`. It opens the door before it imports JAX."""

import dataclasses
import functools
import logging
import os
import signal
import socket
import time
from typing import NoReturn

from bridge.errors import BridgeError
from bridge.limits import allow_deep_graphs
from bridge.transport import address, monitoring, supervisor
from bridge.transport.admission import tls_context
from bridge.transport.door import MEMBERSHIP_OPS, Door
from bridge.transport.membership import Membership
from bridge.transport.monitoring import event
from bridge.transport.supervisor import Handover


def resume() -> NoReturn:
    """The start of each process but a server's first."""
    try:
        run(Handover.take())
    except Exception as error:
        event(
            "gave up",
            logging.ERROR,
            why=error.message if isinstance(error, BridgeError) else repr(error),
        )
        os._exit(1)


def run(handover: Handover) -> NoReturn:
    monitoring.log_as_json()
    socket_file, max_run_seconds = handover.socket_file, handover.max_run_seconds
    is_worker = handover.role == "worker"

    def leave(status: int) -> NoReturn:
        if socket_file and not is_worker:
            socket_file.unlink(missing_ok=True)
        # A normal exit would wait for whatever the devices are still computing.
        os._exit(status)

    def give_up(why: str) -> None:
        event("gave up", logging.ERROR, why=why)
        leave(1)

    if handover.role == "supervisor":
        leave(supervisor.supervise(handover))
    if handover.lifeline is not None:
        supervisor.end_with_supervisor(handover.lifeline)

    # Starting the devices changes the environment, so the next process gets a copy from before.
    replace = functools.partial(supervisor.replace_process, handover, dict(os.environ))
    place, policy = handover.assignment, handover.policy
    if handover.certificate:
        policy = dataclasses.replace(policy, tls=tls_context(*handover.certificate))
    membership, door = Membership(policy, place, replace), Door(policy)
    door.handle(MEMBERSHIP_OPS, membership.greet)
    allow_deep_graphs()
    door.open(listener := socket.socket(fileno=handover.listener))

    from bridge.runtime.group.hosts import Group
    from bridge.runtime.startup import start
    from bridge.runtime.watchdog import Watchdog
    from bridge.transport.group import Host
    from bridge.transport.server import Server

    group = None
    if place and place.size > 1:
        group = Group(place.host, place.port, place.size, place.index)
    started = start(handover.settings)
    started.give_up = give_up
    overdue = functools.partial(give_up, "a program ran past --max-run-seconds")
    watchdog = Watchdog(max_run_seconds, overdue) if max_run_seconds else None
    host = Host(group, started, give_up) if group else None
    server = Server(door, started, policy, watchdog, host)
    stopping = membership.stopping

    def stop(*_: object) -> None:
        # A worker hears of one signal many times. Its supervisor counts them.
        if stopping.is_set() and not is_worker:
            leave(1)
        stopping.set()

    for number in supervisor.STOPS:
        signal.signal(number, stop)
    server.start()
    membership.started(server.owners)
    http = None if handover.metrics is None else socket.socket(fileno=handover.metrics)
    if http:
        monitoring.serve_http(http, lambda: not server.draining, server.metrics)
    event(
        "listening",
        address=address.describe(listener),
        metrics=http and address.describe(http),
        platform=started.name,
        devices=len(started.devices),
    )
    # A signal may reach any thread, and is handled only once this one wakes.
    while not stopping.is_set():
        membership.leave_if_unused()
        time.sleep(0.1)
    event("draining")
    event("stopped", drained=server.drain(handover.drain_seconds, membership.is_watched))
    leave(0)
