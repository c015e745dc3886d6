import re
import subprocess

from tests.cross import beam


def test_the_demo_trains_without_nx(ebin):
    output = subprocess.run(
        ["mix", "run", "--no-compile", "../../examples/digits/without_nx.exs"],
        cwd=beam.HERE,
        env=beam.environment() | {"NX_BRIDGE_DEVICES": "8", "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
        timeout=300,
    ).stdout
    assert "all_reduce" in output
    assert float(re.search(r"Test accuracy: (.+)%", output)[1]) > 95
    assert float(re.search(r"on one device: (.+)", output)[1]) < 1e-4
