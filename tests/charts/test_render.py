"""What Helm makes of the values, without a cluster."""

import json
import tomllib

import pytest
import yaml

from tests.charts.chart import CHART, EXAMPLES, containers, flags, pod_specs, render
from tests.support.kubernetes import ROOT, run_tool
from warmpod import cli
from warmpod.commands import Command
from warmpod_router.tenants.file import read_tenants

EVERY_SECRET = [
    f"secrets.{entry}.name=mine" for entry in yaml.safe_load((CHART / "values.yaml").read_text())["secrets"]
]
CENTRAL = ["events.mode=central", "indexer.replicas=1"]


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    """Gives each warmpod container's command and config to the real command line, and returns what that made of it."""
    parsed = []
    monkeypatch.setattr(Command, "serve", lambda _, load: parsed.append(load()[0]))
    monkeypatch.setattr(cli, "configure_logging", lambda _: None)

    def parse(objects, ip="10.0.0.5"):
        found = {}
        for container in (each for spec in pod_specs(objects) for each in containers(spec)):
            program, name, *words = [*container["command"], *container.get("args", [])]
            if program == "warmpod":
                if config := objects.get(("ConfigMap", f"warmpod-{name}")):
                    (tmp_path / "config.yaml").write_text(config["data"]["config.yaml"])
                cli.run([name, *(w.replace("/etc/warmpod", str(tmp_path)).replace("$(POD_IP)", ip) for w in words)])
                found[name] = parsed.pop()
        return found

    return parse


def refusal(*settings):
    done = run_tool("helm", "template", CHART, *flags(settings=settings), check=False)
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("examples", [(), *((name,) for name in EXAMPLES)], ids=str)
def test_the_defaults_and_each_example_pass_lint_and_warmpod_takes_them(examples, settings_of):
    run_tool("helm", "lint", "--strict", CHART, *flags(*examples))
    assert settings_of(render(examples=examples))["router"].selector


@pytest.mark.parametrize(
    ("settings", "processes"),
    [
        ([], 1),
        (["router.resources.requests.cpu=4"], 4),
        (["router.resources.requests.cpu=2.5"], 2),
        (["router.resources.requests.cpu=3500m"], 3),
        (["router.resources.requests=null", "router.resources.limits.cpu=6"], 6),
        (["router.resources=null"], 1),
        (["router.resources.requests.cpu=8", "router.processes=1"], 1),
    ],
)
def test_a_router_has_a_front_end_for_each_whole_core_that_it_requests(settings, processes, settings_of):
    assert settings_of(render(*settings))["router"].processes == processes


def test_by_default_two_indexers_each_dial_every_pod(settings_of):
    objects = render()
    assert [objects["Deployment", f"warmpod-{name}"]["spec"]["replicas"] for name in ("router", "indexer")] == [2, 2]
    assert objects["Role", "warmpod.llm"]["rules"] == [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    ]
    assert not {kind for kind, _ in objects} & {"ClusterRole", "ClusterRoleBinding", "Secret"}
    assert settings_of(objects)["indexer"].events is None
    assert ("Service", "warmpod-events") not in objects


def test_the_central_indexer_never_runs_beside_another(settings_of):
    objects = render(*CENTRAL, "pods.ranks=3")
    assert objects["Deployment", "warmpod-indexer"]["spec"]["strategy"] == {"type": "Recreate"}
    assert [port["port"] for port in objects["Service", "warmpod-events"]["spec"]["ports"]] == [5557, 5558, 5559]
    assert settings_of(objects)["indexer"].ranks == 3


def test_every_container_is_read_only_and_asks_for_resources():
    objects = render(examples=("production", "vllm"))
    found = [container for spec in pod_specs(objects) for container in containers(spec)]
    assert {each["name"] for each in found} == {"router", "indexer", "valkey", "engine", "warmpod-sidecar", "test"}
    for container in found:
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
    assert "replicas" not in objects["Deployment", "warmpod-router"]["spec"], "an upgrade would undo the autoscaler"


def test_vllm_gets_its_gpus_and_binds_one_publisher_for_each_rank(settings_of):
    objects = render("pods.ranks=2", "serving.gpus=2", *EVERY_SECRET, "valkey.enabled=true", examples=("vllm",))
    sidecar, engine = containers(objects["Deployment", "warmpod-serving"]["spec"]["template"]["spec"])
    events = json.loads(next(word for word in engine["command"] if "kv-events" in word).partition("=")[2])
    assert (engine["resources"]["limits"], sidecar["restartPolicy"]) == ({"nvidia.com/gpu": 2}, "Always")
    assert (events["endpoint"], "--data-parallel-size=2" in engine["command"]) == ("tcp://*:5557", True)
    assert {"HF_TOKEN", "VLLM_API_KEY"} <= {entry["name"] for entry in engine["env"] if "valueFrom" in entry}
    assert settings_of(objects)["sidecar"].ranks == 2


@pytest.mark.parametrize("sidecar", ["true", "false"])
def test_with_ipv6_everything_listens_on_it(settings_of, sidecar):
    objects = render("ipv6=true", "picker.enabled=true", f"serving.sidecar.enabled={sidecar}", examples=["demo"])
    found = settings_of(objects, ip="fd00::5")
    router, indexer, worker = found["router"], found["indexer"], found["worker"]
    listeners = (router.listen, router.admin, router.ext_proc, indexer.http, indexer.grpc, worker.listen)
    assert {address.host for address in listeners} == {"::"}
    assert worker.topic == "kv@[fd00::5]:8000@demo"


def test_tenants_become_a_file_that_the_router_reads(settings_of, tmp_path):
    objects = render(
        "tenants.chat.keys.name=chat-keys,tenants.chat.priority=10,tenants.chat.tokensPerMinute=2000000",
        "tenants.chat.models={qwen},tenants.batch.maxInFlight=8,tenants.batch.isolateCache=true",
        "secrets.saltSecret.name=salt",
    )
    (tmp_path / "tenants.yaml").write_text(objects["ConfigMap", "warmpod-router"]["data"]["tenants.yaml"])
    batch, chat = read_tenants(tmp_path / "tenants.yaml").values()
    assert (chat.priority, chat.tokens_per_minute, chat.models) == (10, 2_000_000, {"qwen"})
    assert (batch.max_in_flight, batch.isolate_cache, batch.key_file) == (8, True, None)
    assert str(chat.key_file) == "/tenant-keys/chat-keys/keys"
    assert settings_of(objects)["router"].tenants_file.name == "tenants.yaml"
    (test_pod,) = (each["spec"] for (kind, _), each in objects.items() if kind == "Pod")
    assert test_pod["volumes"][0]["projected"]["sources"][0]["secret"]["name"] == "chat-keys"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("tenants.a.isolateCache=true", "needs secrets.saltSecret"),
        ("tenants.a.keys.name=keys,tenants.b.keys.name=keys", "the same Secret and key"),
        ("tenants.a.max-in-flight=1", "max-in-flight"),
    ],
)
def test_a_mistake_in_tenants_is_named(settings, cause):
    assert cause in refusal(settings)


def test_tokenizers_come_from_a_volume_when_offline(settings_of):
    objects = render(examples=("offline",))
    router = objects["Deployment", "warmpod-router"]["spec"]["template"]["spec"]["containers"][0]
    assert {"name": "HF_HUB_OFFLINE", "value": "1"} in router["env"]
    assert {"name": "tokenizers", "mountPath": "/tokenizers", "readOnly": True} in router["volumeMounts"]
    settings = settings_of(objects)["router"]
    assert list(map(str, settings.tokenizer)) == ["Qwen/Qwen3-8B=/tokenizers/qwen3-8b"]
    assert settings.selector == "app in (vllm,sglang),!canary"


def test_a_components_options_beat_the_shared_ones_and_restart_only_it(settings_of):
    def checksums(objects):
        deployments = (objects["Deployment", f"warmpod-{name}"] for name in ("router", "indexer"))
        return [each["spec"]["template"]["metadata"]["annotations"]["checksum/config"] for each in deployments]

    shared = ["config.max-blocks=200000000", "config.token-check-rate=1"]
    before, after = render(*shared), render(*shared, "router.config.token-check-rate=0")
    found = settings_of(after)
    assert [(each.max_blocks, each.token_check_rate) for each in found.values()] == [(2e8, 0), (2e8, 1)]
    assert [old == new for old, new in zip(checksums(before), checksums(after), strict=True)] == [False, True]


def test_aliases_and_tenants_change_without_new_pods(settings_of):
    before = render("tenants.a.weight=1")
    after = render("tenants.a.weight=2,tenants.b.weight=1", "aliases.chat.org/v1=90,aliases.chat.llama:8=0")
    assert before["Deployment", "warmpod-router"] == after["Deployment", "warmpod-router"]
    (alias,) = settings_of(after)["router"].alias
    assert (alias.name, dict(alias.weights)) == ("chat", {"org/v1": 90, "llama:8": 0})
    assert "needs a weight above 0" in refusal("aliases.chat.v1=0")


def test_adapter_sources_change_without_new_pods(settings_of):
    listed = render("adapterSources.sql=/adapters/sql\\,model=qwen")
    assert listed["Deployment", "warmpod-router"] == render()["Deployment", "warmpod-router"]
    (source,) = settings_of(listed)["router"].adapter_source
    assert (source.name, source.path, source.model) == ("sql", "/adapters/sql", "qwen")


def test_the_capture_and_the_pickers_secrets_are_mounted_where_the_router_looks(settings_of):
    guards = "secrets.pickerToken.name=token,secrets.pickerClientCa.name=ca"
    objects = render("router.capture=true", guards, examples=("gateway",))
    settings, spec = settings_of(objects)["router"], objects["Deployment", "warmpod-router"]["spec"]["template"]["spec"]
    (secrets,) = (volume["projected"]["sources"] for volume in spec["volumes"] if volume["name"] == "secrets")
    files = {f"/secrets/{item['path']}" for source in secrets for item in source["secret"].get("items", ())}
    assert {str(settings.ext_proc_token_file), str(settings.ext_proc_client_ca_file)} == files
    assert {"name": "capture", "mountPath": str(settings.capture.parent)} in spec["containers"][0]["volumeMounts"]
    assert "needs secrets.tls" in refusal(guards, "picker.enabled=true")


def test_labels_set_as_numbers_or_booleans_stay_text(settings_of):
    labels = [r"pods.selector.matchLabels.llm-d\.ai/serving=true", "pods.selector.matchLabels.build=20260101"]
    objects = render(*labels, "image.tag=20260101", examples=("demo",))
    template = objects["Deployment", "warmpod-serving"]["spec"]["template"]
    assert {"llm-d.ai/serving": "true", "build": "20260101"}.items() <= template["metadata"]["labels"].items()
    assert template["spec"]["containers"][0]["image"] == "warmpod:20260101"
    assert settings_of(objects)["router"].selector == "build=20260101,llm-d.ai/serving=true"


def test_rights_and_policy_go_to_the_pods_namespace():
    objects = render("pods.namespace=gpus", "networkPolicy.enabled=true", "pods.port=30000")
    assert {kind for (kind, _), each in objects.items() if each["metadata"]["namespace"] == "gpus"} == {
        *("Role", "RoleBinding", "NetworkPolicy")
    }
    insiders, anyone = objects["NetworkPolicy", "warmpod-serving.llm"]["spec"]["ingress"]
    assert insiders["from"][0]["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "llm"}}
    assert anyone == {"ports": [{"port": 30000}]}


def test_ports_without_a_token_are_open_to_their_own_peers_only():
    picker, _ = render(examples=("gateway",))["NetworkPolicy", "warmpod-router"]["spec"]["ingress"]
    assert picker["ports"] == [{"port": "picker"}]
    assert picker["from"] == yaml.safe_load(EXAMPLES["gateway"].read_text())["networkPolicy"]["pickerFrom"]
    events, _ = render("pods.ranks=2", examples=("llm-d",))["NetworkPolicy", "warmpod-indexer"]["spec"]["ingress"]
    assert events["ports"] == [{"port": 5557, "endPort": 5558}]
    assert [peer["podSelector"] for peer in events["from"]] == [{"matchLabels": {"llm-d.ai/inference-serving": "true"}}]


def test_long_release_names_stay_apart_and_within_a_services_limit():
    first, second = (render(*CENTRAL, release="1." + "x" * 50 + last) for last in "ab")
    assert not first.keys() & second.keys()
    assert all(len(name) <= 63 and name[0].isalpha() and "." not in name for kind, name in first if kind == "Service")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("events.mode=central", "indexer.replicas=1"),
        ("events.mode=central,indexer.replicas=1,indexer.enabled=false", "indexer.enabled=true"),
        ("events.mode=central,indexer.replicas=1,pods.eventsPort=5557", "pods.eventsPort"),
        ("events.mode=central,indexer.replicas=1,ipv6=true", "ipv6 needs events.mode=dial"),
        ("serving.enabled=true,serving.model=m,serving.sidecar.enabled=false,ipv6=true", "ipv6 needs serving.sidecar"),
        ("indexer.config.events=tcp://*:5557", "cannot be set under `config`"),
        ("config.selector=app", "cannot be set under `config`"),
        ("valkey.enabled=true,redis.url=redis://r", "not both"),
        ("redis.url=redis://:hunter2@r:6379", "must not hold a password"),
        ("secrets.redisPassword.name=r", "needs valkey.enabled or redis.url"),
        ("router.autoscaling.minReplicas=9", "above maxReplicas"),
        ("serviceAccount.create=false", "needs serviceAccount.name"),
        ("picker.inferencePool.enabled=true", "needs picker.enabled"),
        ("picker.enabled=true,picker.inferencePool.enabled=true,pods.namespace=gpus", "share a namespace"),
        ("serving.enabled=true", "needs serving.model"),
        ("serving.enabled=true,serving.model=demo", "needs serving.engine=worker"),
        ("serving.enabled=true,serving.model=m,serving.sidecar.enabled=false,secrets.curveKey.name=c", "sidecar"),
        (r"serving.enabled=true,serving.model=m,pods.selector.matchLabels.app\.kubernetes\.io/name=x", "another label"),
        ("serving.enabled=true,serving.model=m,pods.ranks=2", "raise serving.gpus"),
        ("serving.enabled=true,serving.engine=worker,serving.model=m,image.tag=1@sha256:ab", "Set serving.image"),
        ("router.replicass=3", "replicass"),
        ("selector=app", "selector"),
        ("pods.selector.app=vllm", "app"),
        ("pods.port=70000", "port"),
        ("router.service.nodePort=30080", "need router.service.type=NodePort"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(settings, message):
    assert message in refusal(settings)


def test_engine_arguments_may_be_numbers_and_config_may_be_empty(settings_of):
    objects = render("serving.enabled=true,serving.model=m,config=null", "serving.args={--max-model-len,1000000}")
    (engine,) = objects["Deployment", "warmpod-serving"]["spec"]["template"]["spec"]["containers"]
    assert engine["args"] == ["--max-model-len", "1000000"]
    assert settings_of(objects)["router"].selector


def test_the_schema_knows_exactly_the_documented_values():
    schema = json.loads((CHART / "values.schema.json").read_text())

    def compare(values, described, path):
        # Shared definitions are Kubernetes' own types, or free maps. A selector is empty by default.
        if "properties" in described and path[-1:] != ["selector"]:
            assert described["additionalProperties"] is False, path
            assert values.keys() == described["properties"].keys() - {"global"}, path
            for key, value in values.items():
                compare(value, described["properties"][key], [*path, key])

    compare(yaml.safe_load((CHART / "values.yaml").read_text()), schema, [])


def test_the_chart_and_the_patch_carry_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)
    assert f"image: warmpod:{version}\n" in (ROOT / "examples/sidecar/sidecar.yaml").read_text()
