"""The real erlport library, where it is installed."""

import pytest

from tests.cross import beam, transports


@pytest.mark.parametrize("scenario", beam.scenarios("erlport.ex"))
def test_erlport(ebin, tmp_path, scenario):
    with transports.erlport(tmp_path) as transport, beam.started(ebin, transport) as vm:
        vm.run(scenario)
