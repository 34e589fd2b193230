"""Takes `vllm serve`'s flags, and runs the timed worker with the sockets that vLLM would open for them."""

import argparse
import json
import os
import sys

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["serve"])
parser.add_argument("model")
parser.add_argument("--host", required=True)
parser.add_argument("--port", default="8000")
parser.add_argument("--enable-prompt-tokens-details", action="store_true")
parser.add_argument("--shutdown-timeout", type=int)
parser.add_argument("--kv-events-config", type=json.loads, default={})
given = parser.parse_args()

flags = ["--model=demo", "--backend=timed", f"--served-model-name={given.model}", f"--listen={given.host}:{given.port}"]
if not given.enable_prompt_tokens_details:
    flags.append("--no-prompt-tokens-details")
events = given.kv_events_config
if events.get("enable_kv_cache_events") and events.get("publisher") == "zmq":
    flag = "--events" if "*" in events["endpoint"] else "--events-to"
    flags += [f"{flag}={events['endpoint'].replace('*', given.host)}", f"--topic={events.get('topic', '')}"]
    if "replay_endpoint" in events:
        flags.append(f"--replay={events['replay_endpoint'].replace('*', given.host)}")
os.execv(sys.executable, [sys.executable, "-m", "warmpod", "worker", *flags])
