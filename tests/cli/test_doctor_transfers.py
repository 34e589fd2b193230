"""The doctor on a fleet with roles."""

from contextlib import AsyncExitStack

import pytest

from tests.cli.test_doctor import BRIEFLY, codes, doctor, port
from tests.router.test_split import bootstrap, counted
from tests.support.engines import front, worker
from tests.support.scripted_pods import scripted_pods, status


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


async def pod(start, role, **options):
    return f"{await start(worker(events=port(), replay=port(), **{'kv_transfer': True} | options))},role={role}"


async def test_every_pod_is_in_a_proven_transfer(start):
    report = await doctor(*[await pod(start, role) for role in ("prefill", "decode", "both")])
    assert (report.ok, report.findings, [each.findings for each in report.pods]) == (True, [], [[], [], []])
    assert [each.transfers_from for each in report.pods] == [[], [report.pods[0].pod], [report.pods[0].pod]]


async def test_a_worker_without_the_flag_and_a_missing_role_are_named(start):
    prefill, decode = await pod(start, "prefill"), await pod(start, "decode", kv_transfer=False)
    report = await doctor(prefill, decode)
    assert (report.ok, codes(report, pod=1)) == (False, [["transfer-off"]])
    assert "--kv-transfer" in report.pods[1].findings[0].causes[0].fix
    report = await doctor(prefill)
    assert (report.ok, report.findings[0].causes[0].code) == (False, "missing-role")
    report = await doctor(await pod(start, "decode"))
    assert (report.ok, [each.severity for each in report.findings]) == (True, ["warning"])


async def test_a_pod_that_has_no_partner_is_named_although_other_pods_have(start):
    ((lone,), _, _) = await start(scripted_pods(bootstrap("prefill")))
    report = await doctor(await pod(start, "prefill"), await pod(start, "decode"), lone.spec)
    assert (report.ok, [codes(report, pod=number) for number in range(3)]) == (False, [[], [], [["transfer-off"]]])


def misnamed(path, body):
    if params := body.get("kv_transfer_params"):
        params["remote_request_id"] = "unknown"


def ignored(path, body):
    body.pop("kv_transfer_params", None)


@pytest.mark.parametrize(
    ("faulty", "edit", "code"),
    [(1, misnamed, "transfer-failed"), (1, ignored, "transfer-off"), (0, ignored, "transfer-off")],
)
async def test_the_pod_that_breaks_the_transfer_is_named(start, faulty, edit, code):
    urls = [await start(worker(events=port(), replay=port(), kv_transfer=True)) for _ in range(2)]
    urls[faulty] = await start(front(urls[faulty], edit_request=edit))
    report = await doctor(f"{urls[0]},role=prefill", f"{urls[1]},role=decode")
    assert (codes(report, pod=faulty), codes(report, pod=1 - faulty)) == ([[code]], [])


async def test_pods_that_serve_nothing_whole_are_probed_in_pairs():
    async with scripted_pods(bootstrap("prefill"), bootstrap("decode")) as ((prefill, decode), _, seen):
        prefill.unscripted = decode.unscripted = counted(0)
        assert (await doctor(prefill.spec, decode.spec, wait=BRIEFLY)).pods[1].transfers_from == [prefill.id]
        assert [each for each in seen if "bootstrap_room" not in each.json()] == []
        decode.unscripted = status(500)
        assert codes(await doctor(prefill.spec, decode.spec, wait=BRIEFLY), pod=1) == [["transfer-failed"]]
