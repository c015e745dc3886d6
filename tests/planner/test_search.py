from dataclasses import replace

import pytest

from bridge.errors import BridgeError
from bridge.ir.planning import Forecast, HardwareChoice, Planning
from bridge.ir.program import Program, Value
from bridge.ir.rewrite import Builder, Compilation
from bridge.ir.sharding import Mesh
from bridge.ir.types import DTYPES, TensorType
from bridge.ir.verify import verify
from bridge.passes.layouts import find_plan, fitting_plan, plan_layouts
from bridge.planner.constraints import constrained
from bridge.planner.costs import can_split
from bridge.planner.hardware import KNOWN
from bridge.planner.trips import trips
from bridge.runtime.memory_limit import Attempt, within_limit
from tests.passes.test_recompute import gradient
from tests.targets import CPU, CUDA

F32, S32 = DTYPES["f32"], DTYPES["s32"]


def tensor(*shape):
    return Value(TensorType(F32, shape))


def dot(b, x, y):
    return b.op("dot", x, y, contract=((len(x.shape) - 1,), (0,)), batch=((), ()))


def planned(body, devices=4, limit=None, **figures):
    count, whole = len(body.params), tuple(((),) * len(x.shape) for x in body.params)
    hardware = HardwareChoice(figures.pop("like", None), tuple(figures.items()))
    mesh = Mesh(("x",), (devices,), tuple(range(devices)))
    program = Program("main", body, mesh, ("",) * count, whole, (None,) * len(body.results))
    planning = Planning(frozenset(range(count)), hardware=hardware)
    return replace(program, planning=planning, memory_limit=limit)


def mlp(layers, *batch, width=512, hidden=2048):
    b, params = Builder(), [tensor(*batch, width)]
    x = params[0]
    for _ in range(layers):
        params += [tensor(width, hidden), tensor(hidden, width)]
        x = b.op("add", x, dot(b, b.op("tanh", dot(b, x, params[-2])), params[-1]))
    return b.finish(params, [x])


def test_a_small_batch_gets_megatrons_plan_in_every_layer():
    plan = find_plan(planned(mlp(3, 1)), CPU)
    assert plan.input_specs[1:] == (((), ("x",)), (("x",), ())) * 3
    # The last sum leaves each device a quarter of the result.
    assert plan.solution.sent == (2 * 512 + 128) * 4
    verify(constrained(plan).body)


def test_a_long_sequence_is_split_when_the_batch_cannot_be():
    plan = find_plan(planned(mlp(2, 1, 8192)), CPU)
    assert plan.input_specs[0] == plan.output_specs[0] == ((), ("x",), ())
    assert plan.solution.sent == 0


def test_experts_are_split_by_expert():
    b, x, experts = Builder(), tensor(4, 8, 512), tensor(4, 512, 512)
    y = b.op("dot", x, experts, contract=((2,), (1,)), batch=((0,), (0,)))
    assert find_plan(planned(b.finish([x, experts], [y])), CPU).input_specs[1] == (("x",), (), ())


def test_a_limit_is_met_at_a_price():
    body, weights = mlp(4, 1024), 8 * 512 * 2048 * 4
    free, tight = (find_plan(planned(body, limit=n), CPU) for n in (None, weights * 3 // 4))
    assert free.solution.peak.bytes > weights
    assert tight.fits
    assert tight.solution.seconds > free.solution.seconds
    assert not find_plan(planned(body, limit=weights // 5), CPU).fits


def test_a_table_that_does_not_divide_is_split():
    b, x, table = Builder(), tensor(1, 63), tensor(63, 50_257)
    plan = find_plan(planned(b.finish([x, table], [dot(b, x, table)])), CPU)
    assert plan.input_specs[1] == plan.output_specs[0] == ((), ("x",))
    assert plan.held == 4 * (63 + 64 * 12_565)


@pytest.mark.parametrize(
    ("size", "parts", "allowed"),
    [(7, [4], True), (5, [4], False), (50_257, [2, 2], False), (50_259, [2, 2], True)],
)
def test_an_uneven_split_has_little_padding_and_nests(size, parts, allowed):
    assert can_split(size, parts, evenly=False) == allowed


# An argmax gathers a value and an index from each of the four devices.
@pytest.mark.parametrize(("op", "numbers"), [("take_along_axis", 2), ("argmax", 2 * 2 * 4)])
def test_split_logits_are_not_gathered(op, numbers):
    b, x, head, labels = (
        Builder(),
        tensor(2, 64),
        tensor(64, 65_536),
        Value(TensorType(S32, (2, 1))),
    )
    operands, attrs = ([], {"tie_break": "low"}) if op == "argmax" else ([labels], {})
    picked = b.op(op, dot(b, x, head), *operands, axis=1, **attrs)
    assert (
        find_plan(planned(b.finish([x, head, labels], [picked])), CPU).solution.sent == 4 * numbers
    )


def test_layers_are_computed_again_only_if_no_plan_fits():
    def fitted(limit):
        compilation = Compilation(CUDA)
        plan = fitting_plan(planned(gradient(2**20).body, limit=limit), compilation)
        return plan, compilation.rewrites["recomputed"]

    free, repeated = fitted(None)
    assert not repeated
    tight, repeated = fitted(free.solution.peak.bytes * 2 // 3)
    assert tight.fits
    assert repeated
    assert tight.solution.sent == free.solution.sent


def test_a_device_that_cannot_hold_the_arguments_is_refused():
    with pytest.raises(BridgeError, match=r"(?s)no plan fits in 1000 bytes.*f32.512..2048"):
        plan_layouts(planned(mlp(1, 1), memory=1000.0), Compilation(CPU))


def test_the_planner_aims_lower_when_xla_needs_more_than_it_expected():
    def attempt(variant):
        expected = min(variant.memory_limit, 900)
        return Attempt(expected, 0, expected * 5 // 4, 0, Forecast(expected, ""))

    assert within_limit(planned(mlp(1, 1), limit=1000), attempt) == 800


def test_more_layers_make_no_more_decisions():
    few, many = (find_plan(planned(mlp(layers, 1)), CPU) for layers in (60, 240))
    assert len(many.planner.groups.kinds) == len(few.planner.groups.kinds)
    assert many.solution.sent == pytest.approx(240 * 512 * 4, rel=0.01)


def test_the_mesh_keeps_tensor_parallelism_inside_a_host():
    body = mlp(2, 16, 1, width=8192, hidden=32768)
    program = planned(body, 16, 8 * 10**8, like="h100", network_bandwidth=1e8)
    plan = find_plan(program, CPU, any_mesh=True)
    assert plan.costs.mesh.sizes == (2, 8)
    assert plan.input_specs[1] == ((), ("y",))


def test_a_collective_between_hosts_takes_longer():
    within, between = (KNOWN["h100"].seconds("all_reduce", 1e9, (8, 8), [n]) for n in (1, 0))
    assert within == pytest.approx(2 * 7 / 8 * 1e9 / 4.5e11, rel=0.01)
    assert between == pytest.approx(2 * 7 / 8 * 1e9 / 5e10, rel=0.01)


@pytest.mark.parametrize(
    ("test", "start", "bound", "step"),
    [("less", 0, 10, 1), ("less_equal", 2, 11, 3), ("greater", 9, 0, -2)],
)
def test_a_counted_loops_trips_are_known(test, start, bound, step):
    b, types = Builder(), [TensorType(S32, ())]
    condition = b.subgraph(types, lambda b, i: [b.op(test, i, b.constant(bound, S32))])
    body = b.subgraph(types, lambda b, i: [b.op("add", i, b.constant(step, S32))])
    (end,) = b.emit("while", [b.constant(start, S32)], types, graphs=[condition, body])
    assert trips(end.producer) == len(range(start, bound + (test == "less_equal"), step))


@pytest.mark.parametrize("plan", [{"free": [2]}, {"free": [], "state": [[0, 0], [1, 0]]}, {}])
def test_a_plan_that_does_not_fit_its_program_is_refused(plan):
    with pytest.raises(BridgeError):
        Planning.decode(plan, 2, 1)
