"""The real Elixir link against the real sidecar, on every transport."""

import os

import pytest

from tests.cross.beam import scenarios


@pytest.mark.parametrize("scenario", scenarios("link.ex"))
def test_link(vm, scenario):
    vm.run(scenario)


@pytest.mark.skipif(
    "NX_BRIDGE_TEST_HUGE" not in os.environ, reason="needs 10 GiB: set NX_BRIDGE_TEST_HUGE=1"
)
@pytest.mark.parametrize("scenario", scenarios("huge.ex"))
def test_huge(vm, scenario):
    vm.run(scenario)
