"""`helm test`: sends one request through the router, and checks that the pods' events arrive."""

import collections
import json
import ssl
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from warmpod_proto.runtime.security import read_secret

ROUTER, ADMIN, SECRETS, PATIENCE_SECONDS = sys.argv[1], sys.argv[2], Path(sys.argv[3]), float(sys.argv[4])
AUTHORITIES = SECRETS / "ca.crt"
TLS = ssl.create_default_context(cafile=AUTHORITIES if AUTHORITIES.exists() else None)


def call(url, secret, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    if (SECRETS / secret).exists():
        token = read_secret(SECRETS / secret, secret)
        request.add_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=120, context=TLS) as response:
            return json.load(response), response.headers
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"Cannot reach {url}: {error}")


def wait_for(find, complaint):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := find()):
        if time.monotonic() > deadline:
            sys.exit(complaint)
        time.sleep(0.5)
    return found


def states_with_events():
    states = collections.Counter(pod["state"] for pod in call(f"{ADMIN}/v1/pods", "adminToken")[0]["pods"])
    return states if set(states) - {"estimated"} else None


models = wait_for(
    lambda: call(f"{ROUTER}/v1/models", "apiKeys")[0]["data"],
    "The router has found no serving pod. Check that pods.selector matches ready pods, and pods.port.",
)
# Long enough to fill a block, so that the pod has an event to send.
request = {"model": models[0]["id"], "prompt": f"{time.time()} " + "warm pod " * 200, "max_tokens": 1}
_, headers = call(f"{ROUTER}/v1/completions", "apiKeys", request)
print(f"{headers['x-warmpod-pod']} answered a request for {request['model']}.")
states = wait_for(states_with_events, "No pod's KV events arrive. `warmpod doctor` in a router's pod names the cause.")
print("Pods by state:", ", ".join(f"{count} {state}" for state, count in sorted(states.items())))
