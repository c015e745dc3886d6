"""Requests that turn programs into StableHLO and back."""

from bridge.hlo.export import export_program
from bridge.requests.programs import receive_program
from bridge.requests.table import Reply, Request, handles


@handles("export")
def _export(request: Request) -> Reply:
    fields, target = request.fields, request.client.platform.target
    platform = fields.get("platform", str, target.platform)
    portable = fields.get("portable", bool, target.portable)
    return Reply(payload=[export_program(receive_program(request), platform, portable)])
