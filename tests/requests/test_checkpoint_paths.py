import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from bridge.errors import BridgeError, Reason
from bridge.fields import Fields
from bridge.requests import HANDLERS, Client, Request


def ask(data_dir, op, path):
    fields = Fields({"path": str(path), "tensors": [], "out": 1}, op)
    client = Client(platform=None, data_dir=data_dir)
    return HANDLERS[op](Request(client, fields, channel=None, ask=None))


@pytest.fixture
def data_dir(tmp_path):
    (tmp_path / "data").mkdir()
    save_file({"w": np.ones(2, np.float32)}, tmp_path / "outside")
    (tmp_path / "data/link").symlink_to(tmp_path / "outside")
    return tmp_path / "data"


@pytest.mark.parametrize(
    "op", ["save_checkpoint", "restore_checkpoint", "list_safetensors", "load_safetensors"]
)
def test_no_path_leaves_the_data_folder(data_dir, op):
    for path in [Path("../outside"), data_dir.parent / "outside", Path("link")]:
        with pytest.raises(BridgeError) as caught:
            ask(data_dir, op, path)
        assert caught.value.reason is Reason.UNAUTHORIZED


def test_an_index_reaches_only_files_in_the_data_folder(data_dir):
    save_file({"w": np.ones(2, np.float32)}, data_dir / "inside")
    index = data_dir / "index.json"
    index.write_text(json.dumps({"weight_map": {"w": "inside"}}))
    assert ask(data_dir, "list_safetensors", "index.json").value == [["w", ["f32", [2]]]]

    index.write_text(json.dumps({"weight_map": {"w": "../outside"}}))
    with pytest.raises(BridgeError, match="outside the server's data folder"):
        ask(data_dir, "list_safetensors", "index.json")
