"""The real Elixir link against the real sidecar, on every transport."""

import pytest

from tests.cross.beam import scenarios


@pytest.mark.parametrize("scenario", scenarios("link.ex"))
def test_link(vm, scenario):
    vm.run(scenario)
