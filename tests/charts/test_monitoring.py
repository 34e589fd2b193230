"""The alert rules and the dashboard, under promtool. test_cluster.py holds them against what is really exported."""

import json

import pytest

from tests.charts.chart import ALERTS, DASHBOARD, alert_rules, dashboard_queries, render
from tests.support.kubernetes import run_tool

FLAT, SLOW, FAST = "0x60", "0+1x60", "0+60x60"
HEALTHY = {
    "up": "1x60",
    "process_cpu_seconds_total": "0+30x60",
    'warmpod_pod_healthy{pod="a"}': "1x60",
    'warmpod_pod_healthy{pod="b"}': "1x60",
    'warmpod_router_model_pods{model="m"}': "1x60",
    'warmpod_router_model_pods{model="n"}': "1x60",
    'warmpod_router_requests_total{status="200"}': FAST,
    'warmpod_router_requests_total{status="429"}': SLOW,
    'warmpod_router_requests_total{status="502"}': SLOW,
    'warmpod_router_unscored_requests_total{reason="indexer_unavailable"}': SLOW,
    'warmpod_router_predictions_total{result="exact"}': FAST,
    'warmpod_router_predictions_total{result="too_high"}': SLOW,
    'warmpod_publishers{state="exact"}': "9x60",
    'warmpod_publishers{state="partial"}': "1x60",
    'warmpod_publishers{state="estimated"}': FLAT,
    'warmpod_tokenizer_mismatch{model="m"}': FLAT,
    'warmpod_checkpoints_total{result="failed"}': "3x60",
    "warmpod_index_blocks": "50x60",
    "warmpod_index_max_blocks": "100x60",
    'warmpod_router_prompt_tokens_total{outcome="cached"}': FAST,
    'warmpod_router_prompt_tokens_total{outcome="evicted"}': FAST,
    'warmpod_router_first_byte_seconds_bucket{le="5.0"}': "0+55x60",
    'warmpod_router_first_byte_seconds_bucket{le="25.0"}': FAST,
    'warmpod_router_first_byte_seconds_bucket{le="+Inf"}': FAST,
    "warmpod_router_held": "50x60",
    'warmpod_router_tenant_requests_total{tenant="t"}': FAST,
    'warmpod_router_tenant_refusals_total{tenant="t",code="tenant_max_in_flight"}': SLOW,
    'warmpod_router_tenant_refusals_total{tenant="t",code="model_not_found"}': "0+20x60",
    'warmpod_reload_failed{source="--config"}': "0x42 1x18",
}
FAULTS = {
    "WarmpodDown": {"up": FLAT},
    "WarmpodNoServingPods": {'warmpod_pod_healthy{pod="a"}': "_", 'warmpod_pod_healthy{pod="b"}': "_"},
    "WarmpodModelHasNoPods": {'warmpod_router_model_pods{model="n"}': "1x40 0x20"},
    "WarmpodPodUnhealthy": {'warmpod_pod_healthy{pod="a"}': FLAT},
    "WarmpodRequestsFailing": {'warmpod_router_requests_total{status="502"}': FAST},
    "WarmpodSheddingLoad": {'warmpod_router_requests_total{status="429"}': FAST},
    "WarmpodBusy": {"process_cpu_seconds_total": FAST},
    "WarmpodIndexerUnavailable": {'warmpod_router_unscored_requests_total{reason="indexer_unavailable"}': FAST},
    "WarmpodEventsMissing": {'warmpod_publishers{state="estimated"}': "1x60"},
    "WarmpodIndexIncomplete": {'warmpod_publishers{state="partial"}': "9x60"},
    "WarmpodPredictionsTooHigh": {'warmpod_router_predictions_total{result="too_high"}': FAST},
    "WarmpodTokenizerMismatch": {'warmpod_tokenizer_mismatch{model="m"}': "1x60"},
    "WarmpodIndexNearlyFull": {"warmpod_index_blocks": "95x60"},
    "WarmpodCheckpointsFailing": {'warmpod_checkpoints_total{result="failed"}': SLOW},
    "WarmpodHitRateFalling": {'warmpod_router_prompt_tokens_total{outcome="cached"}': "0+60x20 1200x40"},
    "WarmpodFirstTokensSlow": {'warmpod_router_first_byte_seconds_bucket{le="5.0"}': "0+30x60"},
    "WarmpodQueueGrowing": {"warmpod_router_held": SLOW},
    "WarmpodTenantAtItsLimit": {'warmpod_router_tenant_refusals_total{tenant="t",code="tenant_max_in_flight"}': FAST},
    "WarmpodReloadFailed": {'warmpod_reload_failed{source="--config"}': "1x60"},
}


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "rules.json"
    path.write_text(json.dumps(render(examples=("production",))["PrometheusRule", "warmpod-monitoring"]["spec"]))
    return path


def case(name, series, firing, namespace="llm"):
    def labelled(selector):
        metric, _, labels = selector.rstrip("}").partition("{")
        return f'{metric}{{namespace="{namespace}", job="warmpod", instance="r", {labels}}}'

    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing]
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": labelled(selector), "values": values} for selector, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "45m", "exp_samples": expected}],
    }


def test_promtool_accepts_the_rules_as_shipped_and_as_rendered(rules):
    assert run_tool("promtool", "check", "rules", ALERTS, rules).stdout.count(f"{len(FAULTS)} rules found") == 2


def test_each_fault_fires_its_own_alert_and_only_in_its_own_release(rules):
    assert [rule["alert"] for rule in alert_rules()] == list(FAULTS)
    cases = [case("healthy", HEALTHY, [])]
    for alert, fault in FAULTS.items():
        cases += [case(alert, HEALTHY | fault, [alert]), case(f"{alert} elsewhere", HEALTHY | fault, [], "other")]
    path = rules.with_name("cases.json")
    path.write_text(json.dumps({"rule_files": [rules.name], "evaluation_interval": "1m", "tests": cases}))
    assert "SUCCESS" in run_tool("promtool", "test", "rules", path).stdout


def test_every_query_of_the_dashboard_is_promql(tmp_path):
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(dashboard_queries())]
    (tmp_path / "queries.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run_tool("promtool", "check", "rules", tmp_path / "queries.json").stdout


def test_the_dashboard_reaches_grafana_unchanged():
    config_map = render("monitoring.dashboard.enabled=true")["ConfigMap", "warmpod-monitoring"]
    assert json.loads(config_map["data"]["warmpod.json"]) == DASHBOARD
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
