"""The Elixir codec, alone and against Python's msgpack."""

import msgpack
import pytest

from tests.cross import beam


@pytest.fixture(scope="module")
def codec(ebin):
    with beam.started(ebin, beam.Transport("[]")) as vm:
        yield vm


@pytest.mark.parametrize("scenario", beam.scenarios("codec.ex"))
def test_codec(codec, scenario):
    codec.run(scenario)


def test_both_languages_agree_at_every_change_of_width(codec):
    sizes = [0, 15, 16, 31, 32, 255, 256, 65_535, 65_536]
    values = [
        [None, True, False, 0.1, -1e300, "é𝄞"],
        [2**bits - below for bits in range(64) for below in (0, 1)] + [2**64 - 1],
        [-(2**bits) - below for bits in range(63) for below in (0, 1)] + [-(2**63)],
        ["a" * size for size in sizes],
        [[1] * size for size in sizes],
        [dict.fromkeys(map(str, range(size))) for size in sizes],
    ]
    codec.start("Cross.Codec recode\n" + msgpack.packb(values).hex().upper())
    assert msgpack.unpackb(bytes.fromhex(codec.expect("recoded: "))) == values
    assert codec.expect("scenario: ") == "passed"
