"""Real Envoy, on the example configuration with only its ports changed."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Process, free_port

ROOT = Path(__file__).parents[2]


@contextmanager
def envoy(picker, answers="all", prefix="", tls=False):
    """Yields the process and its URL, once a request gets through it. A `prefix` is routed by, and stripped.

    `answers` says which pass through the picker: all, none, or those that it has sampled.
    """
    program = shutil.which("envoy", path=ROOT / ".tools/bin") or shutil.which("envoy")
    assert program, "Envoy is missing: run `make envoy`"
    port = free_port()
    changes = {
        "port_value: 10000}": f"port_value: {port}}}",
        "port_value: 9002}": f"port_value: {picker.split(':')[1]}}}",
    }
    if answers != "sampled":  # As gateways configure it, with fixed modes.
        changes["allow_mode_override: true"] = "allow_mode_override: false"
        changes['value: "true"}'] = 'value: "false"}'
        changes["request_body_mode: NONE"] = "request_body_mode: FULL_DUPLEX_STREAMED"
    if answers == "all":
        changes["response_body_mode: NONE"] = "response_body_mode: FULL_DUPLEX_STREAMED"
    if prefix:
        changes["{prefix: /}"] = f"{{prefix: {prefix}/}}"
        changes["{cluster: chosen-pod,"] = "{cluster: chosen-pod, prefix_rewrite: /,"
    if tls:  # As gateways do it: the picker's certificate is not checked.
        context = "{'@type': type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext}"
        socket = f"transport_socket: {{name: envoy.transport_sockets.tls, typed_config: {context}}}"
        changes["type: STATIC"] = f"type: STATIC\n      {socket}"
    configuration = (ROOT / "examples/envoy.yaml").read_text()
    for old, new in changes.items():
        assert configuration.count(old) == 1, old
        configuration = configuration.replace(old, new)
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(configuration)
        file.flush()
        with Process(program, "-c", file.name, "--concurrency", 1, "--disable-hot-restart", "-l", "warn") as process:
            url = f"http://127.0.0.1:{port}{prefix}"
            yield process.wait_for(f"{url}/v1/models"), url
