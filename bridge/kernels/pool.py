"""Threads that help with a kernel's tasks.

A token takes hundreds of products, each about as long as waking a thread. So helpers spin-wait for
a moment after a job, which on XLA's own pool would hold its work up. The caller takes tasks too,
and never waits for a helper to start. The pool has one job at a time: other callers work alone.

Each thread begins with a share of adjacent tasks, and then helps with the others' shares. It so
gets the same rows in one layer after another, and finds them in its own cache.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable

from llvmlite import ir

from bridge.kernels.code import I32, I64, LINE, Code, Int, Raw, Variable, raw

RUN, HELP, STATE = "nx_bridge_pool_run", "nx_bridge_pool_help", "nx_bridge_pool_state"

# The state's fields, each in a cache line of its own.
_TAKEN, _JOBS, _DONE, _JOB, _ASLEEP, _PIPE, _SHARES, _CORE, _LEFT = range(0, 9 * LINE, LINE)

_MOST_SHARES = 16
"""Each has its own `_LEFT`. More threads than this begin on the same ones."""

_STATE_BYTES = _LEFT + _MOST_SHARES * LINE

_SPINS = 1000
"""Each offers the core to other threads, and takes a few tenths of a microsecond."""

_ENVIRONMENT_BYTES = 1024
_MASK_BYTES = 128
_MOST_WOKEN = 512


def write(module: Raw) -> None:
    state = ir.GlobalVariable(module, ir.ArrayType(I64, _STATE_BYTES // 8), STATE)
    state.initializer, state.align = ir.Constant(state.value_type, None), LINE
    work = _work(module, state)
    _run(module, state, work)
    _help(module, state, work)


def start(address_of: Callable[[str], int], helpers: int, spin: bool) -> None:
    """The helpers never return to Python, and end with the process."""
    sleep, wake = os.pipe()
    ctypes.c_int64.from_address(address_of(STATE) + _PIPE).value = wake
    ctypes.c_int64.from_address(address_of(STATE) + _SHARES).value = min(helpers + 1, _MOST_SHARES)
    help_ = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address_of(HELP))
    for number in range(1, helpers + 1):
        args = (number, sleep, _SPINS if spin else 1)
        threading.Thread(target=help_, args=args, name="kernels", daemon=True).start()


def _read(code: Code, address: Int) -> Int:
    return Int(code, code.builder.load_atomic(code.pointer(address), "seq_cst", 8))


def _change(code: Code, how: str, address: Int, operand: Int | int) -> Int:
    """Returns what was there before."""
    return Int(code, code.builder.atomic_rmw(how, code.pointer(address), raw(operand), "seq_cst"))


def _do(code: Code, task: Int, job: Int, index: Int) -> None:
    code.call(code.pointer(task, ir.FunctionType(I64, [I64, I64])), job, index)


def _core(code: Code) -> Int:
    if sys.platform != "linux":
        return Int(code, raw(-1))
    return Int(code, code.builder.sext(code.call("sched_getcpu", result=I32), I64))


def _leave(code: Code, core: Int) -> None:
    """Linux often leaves a helper on its caller's core for milliseconds, while another is idle."""
    if sys.platform != "linux":
        return
    allowed = code.stack(_MASK_BYTES)

    def affinity(how: str) -> Raw:
        failure = code.call(f"sched_{how}affinity", I32(0), _MASK_BYTES, allowed, result=I32)
        return code.builder.icmp_signed("==", failure, I32(0))

    is_there = code.builder.and_(core.is_index(8 * _MASK_BYTES), core.equals(_core(code)))
    with code.when(is_there), code.when(affinity("get")):
        word = allowed + core // 64 * 8
        bits, bit = code.word(word, 0), code.builder.shl(raw(1), (core % 64).raw)
        for each in (code.builder.and_(bits.raw, code.builder.not_(bit)), bits):
            code.store(word, each)
            affinity("set")


def _work(module: Raw, variable: Raw) -> Raw:
    """Takes tasks until none is left. A job cannot end while one that was taken is not done."""
    code = Code(module, "work", 1)
    state, [thread] = code.address(variable), code.args
    shares, emptied = code.word(state + _SHARES, 0), Variable(code, 0)
    with code.forever():
        with code.when(emptied.get().equals(shares)):
            code.leave()
        share = (thread + emptied.get()) % shares
        counter = state + _LEFT + share * LINE
        left = _read(code, counter)
        with code.builder.if_else(left < 1) as (empty, some):
            with empty:
                emptied.set(emptied.get() + 1)
            with some:
                swap = code.builder.cmpxchg(
                    code.pointer(counter), left.raw, (left - 1).raw, "seq_cst"
                )
                with code.when(code.builder.extract_value(swap, 1)):
                    _do_taken(code, state, thread, share, left)
    return code.end()


def _do_taken(code: Code, state: Int, thread: Int, share: Int, left: Int) -> None:
    task, job, count, environment = (code.word(state + _JOB, i) for i in range(4))
    with code.when(thread > 0):
        # XLA's threads flush subnormals, and a result must not depend on who computed it.
        code.call("fesetenv", environment)
    _do(code, task, job, _first_task(state, share + 1, count) - left)
    _change(code, "add", state + _DONE, 1)


def _first_task(state: Int, share: Int, count: Int) -> Int:
    return (share * count).over(state.code.word(state + _SHARES, 0))


def _run(module: Raw, variable: Raw, work: Raw) -> None:
    """`run(task, job, count)` calls `task(job, index)` for each index, and waits for them all."""
    code = Code(module, RUN, 3)
    state, (task, job, count) = code.address(variable), code.args
    alone = Variable(code, 1)
    with code.when(count > 1):
        alone.set(_change(code, "xchg", state + _TAKEN, 1))
    with code.when(alone.get() > 0):
        with code.loop(0, count) as index:
            _do(code, task, job, index)
        code.leave()

    environment = code.stack(_ENVIRONMENT_BYTES)
    code.call("fegetenv", environment)
    for field, value in enumerate((task, job, count, environment)):
        code.store(state + (_JOB + 8 * field), value)
    _change(code, "xchg", state + _DONE, 0)
    with code.loop(0, code.word(state + _SHARES, 0)) as share:
        size = _first_task(state, share + 1, count) - _first_task(state, share, count)
        code.builder.store_atomic(
            size.raw, code.pointer(state + _LEFT + share * LINE), "release", 8
        )
    core = _core(code)
    has_moved = code.builder.not_(core.equals(code.word(state + _CORE, 0)))
    with code.when(has_moved):
        code.store(state + _CORE, core)
    _change(code, "add", state + _JOBS, 1)
    woken = _read(code, state + _ASLEEP).at_most(count - 1).at_most(_MOST_WOKEN)
    with code.when(woken > 0):
        _change(code, "sub", state + _ASLEEP, woken)
        code.call("write", code.word(state + _PIPE, 0), environment, woken)
    with code.when(code.builder.or_(has_moved, woken > 0)):
        # A helper may be waiting for this core, and has to run before it can leave.
        code.call("sched_yield")
    code.call(work, 0)
    with code.forever():
        with code.when(_read(code, state + _DONE).equals(count)):
            _change(code, "xchg", state + _TAKEN, 0)
            code.leave()
        code.call("sched_yield")
    code.end()


def _help(module: Raw, variable: Raw, work: Raw) -> None:
    """`help(thread, pipe, spins)`. One that falls asleep as a job comes only misses that job."""
    code = Code(module, HELP, 3)
    state, (thread, pipe, spins) = code.address(variable), code.args
    byte, idle, seen = code.stack(1), Variable(code, 0), Variable(code, 0)
    with code.forever():
        jobs = _read(code, state + _JOBS)
        with code.when(jobs > seen.get()):
            seen.set(jobs)
            with code.when(spins > 1):
                _leave(code, code.word(state + _CORE, 0))
            code.call(work, thread)
            idle.set(0)
        code.call("sched_yield")
        idle.set(idle.get() + 1)
        with code.when(idle.get() > spins):
            _change(code, "add", state + _ASLEEP, 1)
            with code.when(code.call("read", pipe, byte, 1) < 1):
                # A signal woke it, so no caller has taken it off the count.
                _change(code, "sub", state + _ASLEEP, 1)
            idle.set(0)
    code.end()
