"""Runs the commands of docs/operations.md, against a router and two workers."""

import os
import re
import subprocess
import sys
import urllib.error
from pathlib import Path

from tests.support.calls import call, metric_sum
from tests.support.fleet import Worker
from tests.support.processes import free_address, wait_until, warmpod

PAGE = (Path(__file__).parents[2] / "docs/operations.md").read_text()


def test_the_operators_page(tmp_path):
    listen, admin = free_address(), free_address()
    blocks = iter(re.findall(r"```(?:sh|yaml)\n(.*?)```", PAGE, re.DOTALL))

    def next_block():
        addresses = {"10.0.0.5:8000": old.id, "10.0.0.6:8000": new.id, "127.0.0.1:8081": admin}
        return re.sub("|".join(addresses), lambda found: addresses[found[0]], next(blocks))

    def run(**variables):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command, variables = ["bash", "-ec", next_block()], os.environ | {"PATH": path} | variables
        return subprocess.run(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True, timeout=120)

    def ask(model, key="sk-new", topic=0):
        body = {"model": model, "messages": [{"role": "user", "content": f"Topic {topic}"}], "max_tokens": 2}
        try:
            return call(f"http://{listen}/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})
        except urllib.error.HTTPError as error:
            return error.code

    with Worker("--served-model-name", "qwen-v1") as old, Worker("--served-model-name", "qwen-v2") as new:
        old.wait(), new.wait()
        (config := tmp_path / "router.yaml").write_text(next_block())
        (tmp_path / "keys").write_text("sk-old\n")
        with warmpod("router", "--config", config, "--listen", listen, "--admin", admin, cwd=tmp_path) as router:
            router.wait_for(f"http://{admin}/readyz")
            assert ask("qwen-v1") == 401
            assert run().returncode == 0
            wait_until(lambda: ask("qwen-v1", "sk-old") == 401, "the key to be revoked", seconds=10)

            assert (run().returncode, ask("qwen-v1")) == (0, 503)
            config.write_text(config.read_text().replace(",drain=true", ""))

            assert run().returncode == 0
            wait_until(lambda: ask("chat") not in (404, 503), "the alias", seconds=10)
            before = [ask("chat", topic=topic).body["model"] for topic in range(30)]
            assert run().returncode == 0
            weight = 'warmpod_router_alias_weight{alias="chat",model="qwen-v2"}'
            wait_until(lambda: metric_sum(f"http://{admin}", weight) == 50, "the new weights", seconds=10)
            after = [ask("chat", topic=topic).body["model"] for topic in range(30)]
            assert {move for move in zip(before, after, strict=True) if move[0] != move[1]} == {("qwen-v1", "qwen-v2")}

            explained = run(ID=ask("chat").headers["x-request-id"]).stdout
            assert ("alias chat" in explained, '"candidates"' in explained) == (True, True)

            wait_until(lambda: len((tmp_path / "traffic.jsonl").read_text().splitlines()) > 60)
            planned = run()
            assert (planned.returncode, "6 pods" in planned.stdout, "fewest --pods" in planned.stdout) == (
                0,
                True,
                True,
            )
    assert next(blocks, None) is None
