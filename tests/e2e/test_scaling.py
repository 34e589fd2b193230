"""A real router and timed workers, while the fleet changes."""

import json
import random
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.calls import call, metric_sum
from tests.support.fleet import INSTANT, workers
from tests.support.processes import free_address, wait_until, warmpod

WANTED = 'warmpod_router_pods_wanted{model="demo",role="both"}'


@pytest.fixture(scope="module")
def fleet():
    with workers(3, *INSTANT, "--adapter", "tuned", "--max-model-len", 20_000, "--cache-tokens", 400_000) as started:
        yield started


class ChangingRouter:
    def __init__(self, config):
        self._config, self.listen, self.admin = config, free_address(), free_address()

    def set_pods(self, *pods):
        self._config.write_text(json.dumps({"pod": pods}))

    def ask(self, prompt, **fields):
        """Gives the pod, and the tokens that it had to compute."""
        answer = call(f"http://{self.listen}/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields)
        usage = answer.body["usage"]
        return answer.headers["x-warmpod-pod"], usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    def metric(self, *starts):
        return metric_sum(f"http://{self.admin}", *starts)


@contextmanager
def routing(folder, pods, *flags, remote=False):
    router = ChangingRouter(config := folder / "router.yaml")
    router.set_pods(*pods)
    with ExitStack() as stack:
        if remote:
            http, grpc = free_address(), free_address()
            indexer = stack.enter_context(warmpod("indexer", "--config", config, "--http", http, "--grpc", grpc))
            indexer.wait_for(f"http://{http}/readyz")
            flags = *flags, "--indexer", grpc, "--indexer-timeout", 10
        ports = "--listen", router.listen, "--admin", router.admin
        process = stack.enter_context(warmpod("router", "--config", config, *ports, *flags))
        process.wait_for(f"http://{router.admin}/readyz")
        router.log = process.output
        yield router


def tokens(count):
    return list(random.randbytes(count))


@pytest.mark.parametrize(("warms", "processes", "remote"), [(False, 1, False), (True, 1, False), (True, 2, True)])
def test_a_rolling_update_hands_conversations_over(fleet, tmp_path, warms, processes, remote):
    first, second, third = fleet
    (tenants := tmp_path / "tenants.yaml").write_text("tenants: {default: {priority: 1}}")
    kinds = [{"model": "demo"}, {"model": "tuned"}, {"model": "demo", "cache_salt": "pepper"}]
    conversations = [(tokens(8000), kind | {"stream": False}) for kind in kinds]

    def next_turns():
        for history, _ in conversations:
            history += tokens(200)
        return [router.ask(history, **kind) for history, kind in conversations]

    def warmed():
        return router.metric('warmpod_router_warming_tokens_total{reason="handover"}')

    flags = *["--warm"] * warms, "--processes", processes, "--tenants-file", tenants
    with routing(tmp_path, [first.pod], *flags, remote=remote) as router:
        for _ in range(2):
            next_turns()
            time.sleep(2.1)  # The router learns how long a pause can be.
        next_turns()
        wait_until(lambda: router.metric(f'warmpod_router_pod_loss_seconds{{pod="{first.id}"}}') > 0)
        for pods, successor in (([f"{first.pod},drain=true", second.pod], second), ([third.pod], third)):
            counted = "warmpod_router_prompt_tokens_total", "warmpod_router_tenant_tokens_total"
            before, used = warmed(), router.metric(*counted)
            router.set_pods(*pods)
            wait_until(lambda pod=successor: router.metric(f'warmpod_pod_healthy{{pod="{pod.id}"}}'))
            if warms:
                wait_until(
                    lambda at=before: warmed() > at + 24_000 and not router.metric("warmpod_router_warming_pending")
                )
            assert router.metric(*counted) == used > 0
            for pod, computed in next_turns():
                assert pod == successor.id
                assert computed < 400 if warms else computed > 8000
        assert "pepper" not in router.log()
    assert third.complete(conversations[2][0]) == 0, "a salted prompt was warmed without its salt"


def test_a_joining_pod_gets_the_system_prompt(fleet, tmp_path):
    old, new, _ = fleet
    system = tokens(4096)
    with routing(tmp_path, [old.pod], "--warm") as router:
        for _ in range(4):
            router.ask(system + tokens(1000), model="demo")
        router.set_pods(old.pod, new.pod)
        wait_until(lambda: router.metric('warmpod_router_warming_tokens_total{reason="shared"}') >= 4096)
    assert new.complete(system + tokens(10)) == 4096


@pytest.mark.parametrize(("processes", "remote"), [(1, False), (2, True)])
def test_scaling_from_zero(fleet, tmp_path, processes, remote):
    worker, flags = fleet[0], ("--wait-for-pods", 60, "--processes", processes)
    with routing(tmp_path, [], *flags, remote=remote) as router, ThreadPoolExecutor() as pool:
        assert router.metric("warmpod_router_pods_wanted") == 0
        # At first the router knows no model, then it knows one whose pod has left, and then one whose pod drains.
        for without in ([], [], [f"{worker.pod},drain=true"]):
            router.set_pods(*without)
            wait_until(lambda: not router.metric("warmpod_router_model_pods"))
            asked = [pool.submit(router.ask, "Hello", **named) for named in ({"model": "demo"}, {"model": "tuned"}, {})]
            wait_until(lambda: router.metric("warmpod_router_awaiting_pods") == 3)
            assert router.metric(WANTED) == 1
            router.set_pods(worker.pod)
            assert [each.result()[0] for each in asked] == [worker.id] * 3
        with pytest.raises(urllib.error.HTTPError, match="404"):
            router.ask("Hello", model="dmeo")


def test_an_alias_waits_for_any_of_its_models(fleet, tmp_path):
    flags = "--wait-for-pods", 20, "--alias", "chat=retired:999999,demo:1"
    with routing(tmp_path, [], *flags) as router, ThreadPoolExecutor() as pool:
        asked = pool.submit(router.ask, "Hello", model="chat")
        wait_until(lambda: router.metric("warmpod_router_awaiting_pods") == 1)
        router.set_pods(fleet[0].pod)
        assert asked.result()[0] == fleet[0].id


def test_a_listed_adapter_waits_while_its_base_model_s_pods_drain(tmp_path):
    flags = "--wait-for-pods", 20, "--adapter-source", "sql=/adapters/sql"
    with (
        workers(1, *INSTANT, "--adapter-routes") as (worker,),
        routing(tmp_path, [f"{worker.pod},drain=true"], *flags) as router,
        ThreadPoolExecutor() as pool,
    ):
        asked = pool.submit(router.ask, "Hello", model="sql")
        wait_until(lambda: asked.done() or router.metric("warmpod_router_awaiting_pods") == 1)
        assert router.metric("warmpod_router_pods_wanted") == router.metric(WANTED) == 1
        router.set_pods(worker.pod)
        assert asked.result()[0] == worker.id


def test_the_wait_for_a_pod_ends_with_its_cause(tmp_path):
    with routing(tmp_path, [], "--wait-for-pods", 0.2) as router:
        with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
            router.ask("Hello", model='de"mo\n')
        assert "in 0.2 s (--wait-for-pods)" in refusal.value.read().decode()
        assert router.metric('warmpod_router_pods_wanted{model="de\\"mo\\n",role="both"}') == 1
        assert router.metric("warmpod_router_awaiting_pods") == 0
