"""Runs a program in NumPy, as long as its result is the same in any order of rounding.

Tensors hold whole numbers, infinities and NaN, as f64 or s64.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

EXACT_BELOW = 2**24
UFUNCS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "negate": np.negative,
    "abs": np.abs,
    "greater": np.greater,
    "less": np.less,
    "equal": np.equal,
    "is_nan": np.isnan,
    "select": np.where,
}
_RULES = {}


class InexactError(Exception):
    """The program has no one right answer."""


class Oracle:
    """Knows the arrays of a graph's parameters, and computes other values on demand."""

    def __init__(self, known=()):
        self.known = dict(known)
        self.rounded = set()
        """Narrow floats that had to be rounded. XLA may keep more digits, so none is read."""

    def __getitem__(self, value):
        if value not in self.known:
            node = value.producer
            with np.errstate(all="ignore"):
                results = self._apply(node, [self.exact(x) for x in node.inputs])
                for output, result in zip(node.outputs, results, strict=True):
                    self._store(output, np.reshape(result, output.shape))
        return self.known[value]

    def exact(self, value):
        array = self[value]
        if value in self.rounded:
            raise InexactError
        return array

    def _store(self, value, result):
        floats = value.dtype.kind == "float"
        if floats and _largest(result) >= EXACT_BELOW:
            raise InexactError
        stored = result.astype(value.dtype.storage).astype(np.float64 if floats else np.int64)
        converts = floats or result.dtype.kind == "f"
        if converts and not np.array_equal(stored, result, equal_nan=True):
            if not floats or _largest(result) > 60_000:
                raise InexactError
            self.rounded.add(value)
        self.known[value] = stored

    def _apply(self, node, args):
        if node.op == "while":
            while self._run(node.graphs[0], args)[0]:
                args = self._run(node.graphs[1], args)
            return args
        if node.op == "cond":
            return self._run(node.graphs[0 if args[0] else 1], args[1:])
        if node.op in UFUNCS:
            return [UFUNCS[node.op](*args)]
        result = _RULES[node.op](node, *args, **node.attrs)
        return result if isinstance(result, list) else [result]

    def _run(self, graph, args):
        inner = Oracle(zip(graph.params, args, strict=True))
        inner.known |= {value: self.exact(value) for value in graph.captures}
        return [inner.exact(value) for value in graph.results]


def _largest(x):
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


def _summing(count, *factors):
    """Every partial sum of `count` products must fit in f32."""
    if factors[0].dtype.kind == "f" and count * np.prod([*map(_largest, factors)]) >= EXACT_BELOW:
        raise InexactError


def _rule(*ops):
    def register(function):
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


@_rule("as_type", "reshape", "constrain")
def _same(node, x, **_):
    return x


@_rule("constant")
def _constant(node, data):
    return np.frombuffer(data, node.type.dtype.storage).astype(np.float64)


@_rule("broadcast")
def _broadcast(node, x, axes):
    added = [axis for axis in range(len(node.type.shape)) if axis not in axes]
    return np.broadcast_to(np.expand_dims(x, added), node.type.shape)


@_rule("transpose")
def _transpose(node, x, axes):
    return x.transpose(axes)


@_rule("reverse")
def _reverse(node, x, axes):
    return np.flip(x, axes)


@_rule("concatenate")
def _concatenate(node, *parts, axis):
    return np.concatenate(parts, axis)


@_rule("pad")
def _pad(node, x, value, config):
    for axis, (low, high, between) in enumerate(config):
        x = np.moveaxis(x, axis, 0)
        span, before = (len(x) - 1) * (between + 1) + 1, max(low, 0)
        grown = np.full((before + span + max(high, 0), *x.shape[1:]), value)
        grown[before : before + span : between + 1] = x
        x = np.moveaxis(grown[before - low : before + span + high], 0, axis)
    return x


def _window(x, lengths, starts, dynamic_axes, dynamic):
    given = dict(zip(dynamic_axes, map(int, dynamic), strict=True))
    for axis, length in enumerate(lengths):
        start = min(max(given.get(axis, starts[axis]), 0), x.shape[axis] - length)
        yield slice(start, start + length)


@_rule("slice")
def _slice(node, x, *dynamic, starts, dynamic_axes, lengths, strides):
    part = x[tuple(_window(x, lengths, starts, dynamic_axes, dynamic))]
    return part[tuple(slice(None, None, stride) for stride in strides)]


@_rule("put_slice")
def _put_slice(node, x, update, *dynamic, starts, dynamic_axes, **_):
    x = x.copy()
    x[tuple(_window(x, update.shape, starts, dynamic_axes, dynamic))] = update
    return x


@_rule("take")
def _take(node, x, indices, axis):
    return np.take(x, indices, axis, mode="clip")


@_rule("take_along_axis")
def _take_along_axis(node, x, indices, axis):
    return np.take_along_axis(x, np.clip(indices, 0, x.shape[axis] - 1), axis)


@_rule("gather")
def _gather(node, x, indices, axes):
    x = np.moveaxis(x, axes, range(len(axes)))
    return x[tuple(np.moveaxis(np.clip(indices, 0, np.array(x.shape[: len(axes)]) - 1), -1, 0))]


@_rule("indexed_add", "indexed_put")
def _scatter(node, x, indices, updates, axes):
    result = x.copy()
    view = np.moveaxis(result, axes, range(len(axes)))
    inside = np.all((indices >= 0) & (indices < view.shape[: len(axes)]), axis=1)
    if node.op == "indexed_add":
        _summing(len(indices) + 1, np.append(x, updates))
        np.add.at(view, tuple(indices[inside].T), updates[inside])
    elif len(np.unique(indices[inside], axis=0)) == inside.sum():
        view[tuple(indices[inside].T)] = updates[inside]
    else:
        raise InexactError
    return result


def _ufunc(attrs, count, x):
    if attrs["with"] == "add":
        _summing(count, x)
    return UFUNCS[attrs["with"]]


@_rule("aggregate")
def _aggregate(node, x, axes, **attrs):
    return _ufunc(attrs, x.size // node.type.size, x).reduce(x, axes)


@_rule("all", "any")
def _all_or_any(node, x, axes):
    return getattr(np, node.op)(x != 0, axes)


@_rule("argmax", "argmin")
def _position(node, x, axis, tie_break):
    def last(mask):
        return x.shape[axis] - 1 - np.argmax(np.flip(mask, axis), axis)

    best = x == getattr(np, node.op[3:])(x, axis, keepdims=True)
    found = last(best) if tie_break == "high" else np.argmax(best, axis)
    return np.where(np.isnan(x).any(axis), last(np.isnan(x)), found)


@_rule("cumulative")
def _cumulative(node, x, axis, reverse, **attrs):
    flipped = (axis,) if reverse else ()
    return np.flip(_ufunc(attrs, x.shape[axis], x).accumulate(np.flip(x, flipped), axis), flipped)


@_rule("window_aggregate")
def _window_aggregate(node, x, window, strides, padding, window_dilations, **attrs):
    if x.dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        limits = np.iinfo(node.type.dtype.storage)
        low, high = limits.min, limits.max
    ufunc = _ufunc(attrs, np.prod(window), x)
    x = np.pad(x, padding, constant_values={"add": 0, "max": low, "min": high}[attrs["with"]])
    for axis, (size, stride, gap) in enumerate(zip(window, strides, window_dilations, strict=True)):
        x = ufunc.reduce(sliding_window_view(x, (size - 1) * gap + 1, axis)[..., ::gap], -1)
        x = x.take(range(0, x.shape[axis], stride), axis)
    return x


@_rule("window_scatter_max", "window_scatter_min")
def _window_scatter(node, x, source, initial, window, strides, padding):
    """Along one axis. Of equal elements the last is chosen."""
    axis = np.argmax(window)
    _summing(window[axis], source)
    x = np.pad(x if node.op.endswith("max") else -x, padding, constant_values=-np.inf)
    x, source = np.moveaxis(x, axis, -1), np.moveaxis(source, axis, -1)
    windows = sliding_window_view(x, window[axis], -1)[..., :: strides[axis], ::-1]
    *others, position = np.indices(source.shape)
    chosen = position * strides[axis] + window[axis] - 1 - np.argmax(windows, -1)
    result, (low, high) = np.zeros(x.shape), padding[axis]
    np.add.at(result, (*others, chosen), source)
    return np.moveaxis(result[..., low : x.shape[-1] - high], -1, axis) + initial


@_rule("conv")
def _conv(node, x, kernel, strides, padding, input_dilation, kernel_dilation, **attrs):
    _summing(kernel[0].size, x, kernel)
    edges = [(*pair, step - 1) for pair, step in zip(padding, input_dilation, strict=True)]
    x = _pad(node, x.transpose(attrs["input_permutation"]), 0.0, [(0, 0, 0)] * 2 + edges)
    groups, result = attrs["feature_group_size"], 0
    x, kernel = x.reshape(len(x), groups, -1, *x.shape[2:]), np.stack(np.split(kernel, groups))
    sizes = [node.type.shape[axis] for axis in attrs["output_permutation"]]
    for tap in np.ndindex(kernel.shape[3:]):
        steps = zip(np.multiply(tap, kernel_dilation), sizes[2:], strides, strict=True)
        seen = x[..., *(slice(first, first + n * step, step) for first, n, step in steps)]
        result = result + np.einsum("ngi...,goi->ngo...", seen, kernel[..., *tap])
    return result.reshape(sizes).transpose(np.argsort(attrs["output_permutation"]))


@_rule("sort", "argsort")
def _sort(node, x, axis, direction, **_):
    if direction == "asc":
        order = np.argsort(x, axis, stable=True)
    else:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    return order if node.op == "argsort" else np.take_along_axis(x, order, axis)


@_rule("top_k")
def _top_k(node, x):
    order = np.lexsort((-np.where(np.isnan(x), 0, x), ~np.isnan(x)))[..., : node.type.shape[-1]]
    return [np.take_along_axis(x, order, -1), order]


@_rule("dot")
def _dot(node, x, y, contract, batch):
    _summing(np.prod([x.shape[axis] for axis in contract[0]]), x, y)
    paired = dict(zip(batch[1] + contract[1], batch[0] + contract[0], strict=True))
    left, right = range(x.ndim), [paired.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [label for label in (*left, *right) if label not in paired.values()]
    return np.einsum(x, left, y, right, [*batch[0], *free])


@_rule("svd")
def _svd(node, a, **_):
    """Only which singular values are NaN has an exact answer, and only they are read."""
    broken = ~np.isfinite(a).all((-2, -1))[..., None]
    u, values, vt = (np.zeros(value.shape) for value in node.outputs)
    return [u, np.where(broken, np.nan, values), vt]
