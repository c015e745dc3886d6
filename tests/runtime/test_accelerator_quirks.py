"""The routes that only accelerators take, on CPU devices that are given their quirks."""

import copy
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from bridge.client import Client
from bridge.errors import BridgeError
from bridge.ir.sharding import decode_layout
from bridge.requests import programs as handlers
from bridge.runtime import callbacks, download, transfer
from bridge.runtime.platform import Platform
from bridge.runtime.work_queue import WorkQueue
from bridge.transport import address, door
from bridge.transport.admission import Policy
from bridge.transport.server import Server
from tests import programs
from tests.servers import TOKEN
from tests.targets import CPU, CUDA

X = np.arange(4, dtype=np.int32)
ROWS = {"mesh": programs.MESH, "spec": [["a"], ["b"]]}


@pytest.fixture(scope="module")
def platform(request):
    devices = jax.devices()[: getattr(request, "param", None)]
    return Platform("cpu", devices, CUDA.quirks - CPU.quirks)


@pytest.fixture
def client(platform):
    listener = address.listen(address.Tcp("127.0.0.1", 0))
    entrance = door.Door(Policy(TOKEN))
    Server(entrance, platform, Policy(TOKEN)).start()
    entrance.open(listener)
    with Client.connect(address.describe(listener), TOKEN) as connected:
        yield connected


@pytest.fixture
def gate(monkeypatch):
    """A program named "loop" holds the thread that launches it, as on a GPU, until this is set."""
    opened, compile_ = threading.Event(), handlers.load_or_compile

    def gated(platform, data, *rest):
        made = compile_(platform, data, *rest)
        held = replace(made, call=lambda *args: opened.wait(60) and made.call(*args))
        return replace(held, only_enqueues=False) if b"loop" in data else made

    monkeypatch.setattr(handlers, "load_or_compile", gated)
    yield opened
    opened.set()


def on(*devices, **fields):
    mesh = {"axes": [["a", len(devices)]], "devices": list(devices)}
    return programs.add(4, mesh=mesh, input_specs=[[["a"]]] * 2, **fields)


def test_other_devices_reads_and_frees_go_on_during_a_long_launch(client, gate):
    loop, add = client.compile(programs.add(4, name="loop")), client.compile(programs.add(4), 1)
    x, spare = client.put(X), client.put(X)
    (slow,) = client.run(loop, x, x)
    (later,) = client.run(add, slow, x)
    other = client.compile(programs.add(4), 2)
    assert client.read(*client.run(other, x, x)).tolist() == (2 * X).tolist()
    assert client.read(x).tolist() == X.tolist()
    held = client.stats()["buffers"]
    client.free(x, slow, spare, loop)
    assert client.stats()["buffers"] == held - 1
    gate.set()
    assert client.read(later).tolist() == (3 * X).tolist()


@pytest.mark.parametrize("platform", [1], indirect=True)
def test_on_one_device_a_plain_launch_skips_the_queue_unless_it_would_overtake(
    platform, client, gate, monkeypatch
):
    queued, submit = [], WorkQueue.submit
    monkeypatch.setattr(WorkQueue, "submit", lambda *args: queued.append(submit(*args)))
    loop, add = client.compile(programs.add(4, name="loop")), client.compile(programs.add(4))
    x = client.put(X)
    client.stats()
    (first,) = client.run(add, x, x)
    client.stats()
    assert len(queued) == 0
    (later,) = client.run(add, *client.run(loop, first, x), x)
    client.stats()
    assert len(queued) == 2
    gate.set()
    assert client.read(later).tolist() == (4 * X).tolist()
    assert not handlers.load_or_compile(platform, programs.endless(), 0, bool).only_enqueues


def test_meshes_without_a_common_device_overlap(client, gate):
    loop, add, x = client.compile(on(0, 1, name="loop")), client.compile(on(2, 3)), client.put(X)
    (slow,) = client.run(loop, x, x)
    assert client.read(*client.run(add, x, x)).tolist() == (2 * X).tolist()
    assert client.stats()["buffers"] == 2
    gate.set()
    assert client.read(slow).tolist() == (2 * X).tolist()


def test_a_donation_waits_for_an_earlier_reader_on_another_device(client, gate):
    loop = client.compile(programs.add(4, name="loop"), 1)
    take, x, y = client.compile(programs.add(4, donate=[0])), client.put(X), client.put(X)
    (first,), (second,) = client.run(loop, x, y), client.run(take, x, y)
    assert client.stats()["buffers"] == 2
    gate.set()
    assert client.read(first).tolist() == client.read(second).tolist() == (2 * X).tolist()


def test_a_queued_failure_reaches_whoever_reads_its_result(client):
    add, x = client.compile(programs.add(4)), client.put(X)
    client.free(x)
    (total,) = client.run(add, x, x)
    with pytest.raises(BridgeError, match=f"tensor {x.id} does not exist"):
        client.read(*client.run(add, total, total))


def test_a_hook_that_observes_does_not_hold_its_program(client, monkeypatch):
    ended, compile_ = threading.Event(), handlers.load_or_compile

    def noting(*args):
        made = compile_(*args)
        call = lambda *args: (jax.block_until_ready(made.call(*args)), ended.set())[0]  # noqa: E731
        return replace(made, call=call) if made.has_hooks else made

    monkeypatch.setattr(handlers, "load_or_compile", noting)
    nodes = [programs.node("callback", [0], [], index=i, name=f"hook {i}") for i in range(3)]
    watch = client.compile(programs.program([programs.value(0, 4)], nodes, [0]))
    add, x, seen = client.compile(programs.add(4)), client.put(X), []

    def hook(name, value):
        assert ended.wait(60)
        seen.append((name, client.read(*client.run(add, client.put(value), x)).tolist()))

    client.run(watch, x, hook=hook)
    assert seen == [(f"hook {i}", (2 * X).tolist()) for i in range(3)]
    with pytest.raises(ZeroDivisionError):
        client.run(watch, x, hook=lambda *_: 1 / 0)


def test_a_callback_that_is_waited_for_may_use_only_the_host(client):
    ask, x = client.compile(programs.ask()), client.put(X[:2])
    assert client.read(*client.run(ask, x, hook=lambda _, x: [10 * x])).tolist() == [0, 11]
    with pytest.raises(BridgeError, match="keeps its accelerator"):
        client.run(ask, x, hook=lambda *_: [client.read(x)])


def test_a_callback_that_waits_for_another_caller_lets_its_device_go(client, monkeypatch):
    device, compile_ = threading.Lock(), handlers.load_or_compile

    def exclusive(*args):
        made = compile_(*args)

        def call(*args):
            with device:
                return jax.block_until_ready(made.call(*args))

        return replace(made, call=call)

    monkeypatch.setattr(handlers, "load_or_compile", exclusive)
    monkeypatch.setattr(callbacks, "_STALL_SECONDS", 0.05)
    ask, add = client.compile(programs.ask()), client.compile(programs.add(4))
    x, y, sums = client.put(X[:2]), client.put(X), []
    # It keeps to the main channel, as another process of the same VM would.
    other = copy.copy(client)
    other.reserve(*[x.type] * 100)

    def slow(_name, x):
        time.sleep(0.2)
        return [10 * x]

    def through_another(_name, x):
        sums.extend(other.read(*other.run(add, y, y)))
        return [x]

    assert client.read(*client.run(ask, x, hook=slow)).tolist() == [0, 11]
    with pytest.raises(BridgeError, match="kept its accelerator"):
        client.run(ask, x, hook=through_another)
    assert sums == (2 * X).tolist()


@pytest.fixture
def downloads(monkeypatch):
    """The arrays that cross the bus."""
    read = []
    spy = SimpleNamespace(asarray=lambda array: read.append(array) or np.asarray(array))
    monkeypatch.setattr(download, "np", spy)
    monkeypatch.setattr(download, "WHOLE_BYTES", 0)
    return read


@pytest.mark.parametrize("layout", [1, ROWS], ids=["one device", "mesh"])
@pytest.mark.parametrize(("limit", "moved"), [(0, 0), (5, 5), (9, 16), (None, 48)])
def test_a_read_moves_only_the_rows_that_it_needs(platform, downloads, layout, limit, moved):
    x = np.arange(48).reshape(6, 8)
    array = transfer.put(x, platform.sharding(decode_layout(layout)))
    assert transfer.read(array, limit).tolist() == x.ravel()[:limit].tolist()
    assert sum(each.size for each in downloads) == moved
    kept = [array, *(shard.data for shard in array.addressable_shards)]
    assert not {*map(id, kept)} & {*map(id, downloads)}


@pytest.mark.parametrize("spec", [[["a"], ["b"]], [[], []]], ids=["split", "replicated"])
def test_a_move_between_a_device_and_a_mesh_stays_off_the_host(platform, downloads, spec):
    x, sharding = (
        np.arange(48).reshape(6, 8),
        platform.sharding(decode_layout(ROWS | {"spec": spec})),
    )
    source = transfer.put(x, platform.sharding(0))
    spread = transfer.move(platform, source, sharding)
    back = transfer.move(platform, spread, platform.sharding(1))
    assert downloads == []
    assert (spread.sharding, back.devices()) == (sharding, {platform.devices[1]})
    pieces = [source, back, *(shard.data for shard in spread.addressable_shards)]
    assert len({piece.unsafe_buffer_pointer() for piece in pieces}) == len(pieces)
    assert spread.tolist() == back.tolist() == x.tolist()


def test_a_mesh_on_a_tpu_tray_is_a_ring_of_neighbours():
    class Chip(SimpleNamespace):
        __hash__ = object.__hash__

    chips = [
        Chip(id=id_, coords=(id_ % 4, id_ // 4, 0), core_on_chip=0, process_index=0)
        for id_ in range(8)
    ]
    for chip in chips:
        chip.platform, chip.device_kind = "tpu", "TPU v5 lite"
    tray = Platform("tpu", jax.devices())
    tray.devices = chips
    ring = np.array([chips[id_].coords for id_ in tray.arrange((8,))])
    assert np.abs(ring - np.roll(ring, 1, 0)).sum(1).tolist() == [1] * 8
    assert sorted(tray.arrange((3,))) == [0, 1, 2]


@pytest.mark.parametrize(("code", "ends"), [("ILLEGAL_ADDRESS", True), ("INVALID_VALUE", False)])
def test_only_a_lasting_fault_ends_the_sidecar(platform, client, monkeypatch, code, ends):
    def fail(*_args):
        raise jax.errors.JaxRuntimeError(f"INTERNAL: CUDA error: CUDA_ERROR_{code}: details")

    reasons, compile_ = [], handlers.load_or_compile
    monkeypatch.setattr(platform, "give_up", reasons.append)
    monkeypatch.setattr(handlers, "load_or_compile", lambda *a: replace(compile_(*a), call=fail))
    x = client.put(X)
    with pytest.raises(BridgeError, match=code):
        client.read(*client.run(client.compile(programs.add(4)), x, x))
    with pytest.raises(BridgeError, match="unknown request"):
        client.call(f"CUDA_ERROR_{code}")
    assert reasons == [f"the device failed for good with CUDA_ERROR_{code}"] * ends
