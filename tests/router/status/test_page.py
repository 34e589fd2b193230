"""The status page of a real router, in headless Chromium."""

import asyncio
import json
import re
import shutil
import urllib.request
from types import SimpleNamespace

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support.fleet import INSTANT, Worker
from tests.support.processes import free_address, wait_until, warmpod
from tests.support.scripted_pods import after, chat, rig, status
from warmpod import Client

MODEL, REQUEST_ID = "<script>", '"><img>'
PROMPT = list(range(65))
TOKEN = "let-me-in"

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """One worker that has had the same prompt twice, and one pod that does not exist."""
    token_file = tmp_path_factory.mktemp("status") / "token"
    token_file.write_text(TOKEN)
    listen, admin, dead = free_address(), free_address(), free_address()
    with Worker(*INSTANT, "--served-model-name", MODEL, "--cache-tokens", 256, "--block-size", 16) as worker:
        flags = ["--pod", worker.wait().pod, "--pod", f"http://{dead}", "--admin-token-file", token_file]
        with warmpod("router", "--listen", listen, "--admin", admin, *flags) as process:
            process.wait_for(f"http://{admin}/healthz")
            client = Client(f"http://{admin}", token=TOKEN)
            wait_until(lambda: any(pod.healthy and pod.state == "exact" for pod in client.pods()))
            for _ in range(2):
                assert complete(listen, MODEL) == 200
                wait_until(lambda: client.score(MODEL, PROMPT).pods[0].cached_tokens == 64)
            assert complete(listen, "unknown", REQUEST_ID) == 404
            yield SimpleNamespace(url=f"http://{admin}/", listen=listen, pod=worker.id, dead=dead)


def complete(listen, model, request_id="any"):
    body = json.dumps({"model": model, "prompt": PROMPT, "max_tokens": 1}).encode()
    headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
    request = urllib.request.Request(f"http://{listen}/v1/completions", body, headers)
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, router):
    """Fails the test on a script error, a broken content policy, or a request to anywhere else."""
    async with await browser.new_page() as opened:
        faults, urls = [], []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        opened.on("request", lambda request: urls.append(request.url))
        await opened.goto(router.url)
        yield opened
    assert faults == []
    assert {url.partition("?")[0] for url in urls if not url.startswith(f"{router.url}v1/requests/")} == {
        router.url,
        f"{router.url}v1/status",
    }


async def log_in(page, token=TOKEN):
    await page.get_by_label("Admin token").fill(token)
    await page.keyboard.press("Enter")


async def test_nothing_shows_until_the_right_token_and_a_reload_keeps_it(page, router):
    await log_in(page, "wrong")
    await expect(page.get_by_text("refused that token")).to_be_visible()
    assert router.pod not in await page.content()
    await log_in(page)
    await expect(page.locator("#pods")).to_contain_text(router.pod)
    await page.reload()
    await expect(page.locator("#pods")).to_contain_text(router.pod)


async def test_the_figures_are_those_of_the_traffic_and_names_stay_text(page, router):
    await log_in(page)
    await page.get_by_role("button", name="2 h").click()
    await expect(page.locator("#hit-rate")).to_contain_text("2 h ago")
    await expect(page.locator("#hit-rate .figure")).to_contain_text(re.compile(r"49\.2%.*100\.0% predicted exactly"))
    await expect(page.locator("#account dd:has(b)")).to_have_text(
        ["49.2%64", *["0.0%0"] * 3, "0.8%1", "50.0%65", "0.0%0"]
    )
    assert await page.locator("#latency .chart circle").count() >= 2

    await expect(page.locator("#hit-rate .basis")).to_have_text("The engines reported the hit in 2 of 2 answers.")
    dead, why, alive = await page.locator("#pods tbody tr").all()
    await expect(dead).to_contain_text(f"{router.dead}down")
    await expect(why).to_contain_text("cannot connect")
    model = re.compile(f"{re.escape(MODEL)} on warmpod")
    cells = [router.pod, "exact", model, "0", "0", "0%", "25% of 256", "2", "0", "0", "49%"]
    await expect(alive.locator("td")).to_have_text(cells)
    await expect(page.locator("#refusals tbody td")).to_have_text(["1", "404", "No pod lists this model", "unknown"])
    decisions = page.locator("#decisions tbody")
    await expect(decisions).to_contain_text(f"{MODEL}{router.pod}65646498%")
    await expect(decisions).to_contain_text(REQUEST_ID)
    assert await page.locator("script").count() == 1
    assert await page.locator("img").count() == 0


async def test_a_click_explains_a_request(page):
    await log_in(page)
    dialog = page.get_by_role("dialog")
    await page.locator("#decisions").get_by_role("button", name=REQUEST_ID).click()
    await expect(dialog).to_contain_text(re.compile(f"{REQUEST_ID}.*ended with 404", re.DOTALL))
    await dialog.get_by_role("button", name="Close").click()
    await page.locator("#slowest").get_by_role("button", name="any").first.click()
    await expect(dialog).to_contain_text(re.compile(r"(\d+) predicted, \1 reported"))


async def test_it_follows_new_requests_and_says_when_it_cannot(page, router):
    await log_in(page)
    await expect(page.locator("#live")).to_have_text("Live")
    assert complete(router.listen, "unknown", "just-now") == 404
    await expect(page.locator("#decisions tbody tr").first).to_contain_text("just-now")
    await page.context.set_offline(True)
    await expect(page.locator("#notice")).to_contain_text("These figures are from")
    await page.context.set_offline(False)
    await expect(page.locator("#notice")).to_be_hidden()


async def test_two_thousand_pods_can_be_searched_and_sorted_on_a_phone(page):
    async def enlarge(route):
        answer = await route.fetch()
        if answer.ok:
            report = await answer.json()
            alive = next(pod for pod in report["pods"] if pod["healthy"])
            report["pods"] = [alive | {"pod": f"pod-{n}:80", "in_flight": n % 1234} for n in range(2000)]
            report["pods"][700]["state"] = "partial"
        await route.fulfill(response=answer, json=report if answer.ok else None)

    await page.set_viewport_size({"width": 380, "height": 700})
    await page.route("**/v1/status*", enlarge)
    await log_in(page)
    first = page.locator("#pods tbody tr").first
    await expect(page.locator("#pod-counts .pill")).to_have_text(["1,999 exact", "1 partial"])
    await expect(first).to_contain_text("pod-700:80")
    await page.get_by_role("button", name="In flight").click()
    await expect(first).to_contain_text("pod-1233:80")
    boxes = [await first.locator("td").nth(column).bounding_box() for column in (0, 3)]
    assert all(0 <= box["x"] <= 380 - box["width"] for box in boxes), "a pod's name and load are seen together"
    await page.evaluate("scrollTo(0, 0)")
    await expect(page.locator("#warnings")).to_be_in_viewport()
    await page.get_by_label("Filter pods").fill("POD-199 exact")
    await expect(page.locator("#pods tbody tr")).to_have_count(11)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380
    await page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("token", ["wrong", "x" * 20_000, "\u00e9\n"], ids=["wrong", "long", "no header"])
async def test_a_bad_stored_token_brings_the_form_back(page, token):
    await expect(page.get_by_label("Admin token")).to_be_visible()
    await page.evaluate("token => sessionStorage.setItem('token', token)", token)
    await page.reload()
    await expect(page.get_by_text("refused that token")).to_be_visible()


async def test_a_refresh_keeps_a_selection(page, router):
    await log_in(page)
    await page.locator("#pods").get_by_text(router.pod).select_text()
    await expect(page.locator("#live")).to_have_text("Paused")
    assert await page.evaluate("getSelection().toString()") == router.pod
    await page.evaluate("getSelection().removeAllRanges()")
    await expect(page.locator("#live")).to_have_text("Live")


async def test_failing_pods_and_guessed_figures_are_named_in_text(browser):
    async with rig(policy="round-robin") as it, await browser.new_page() as page:
        broken, good = it.pods
        broken.unscripted = status(500)
        for number in range(8):
            await it.post(chat(f"A topic that has the number {number}. " * 3))
        await page.goto(it.admin)
        rows = page.locator("#pods tbody tr")
        await expect(rows.nth(0)).to_contain_text(re.compile(f"{broken.id}(ejected|failing)"))
        failed = str(sum(seen.pod == broken.id for seen in it.seen))
        await expect(rows.nth(0).locator("[data-label=Failed], [data-label=Retried]")).to_have_text([failed] * 2)
        await expect(rows.nth(1)).to_contain_text("The pod answered 500.")
        await expect(rows.nth(2)).to_contain_text(re.compile(f"{good.id}estimated.*predicted"))
        (listed,) = [pod for pod in await it.server.scorer.list_pods() if pod.pod == good.id]
        assert listed.cause and listed.remedy
        await expect(rows.nth(3)).to_have_text(f"{listed.cause} {listed.remedy}")
        await expect(page.locator("#warnings li")).to_contain_text([broken.id, listed.remedy])
        await expect(page.locator("#hit-rate")).to_contain_text(re.compile("tokens, predicted.*in 0 of 8", re.DOTALL))


async def test_the_busiest_tenant_is_named_first_and_before_its_requests_end(browser, tmp_path):
    for name in ("chat", "batch"):
        (tmp_path / name).write_text(f"sk-{name}")
    (tmp_path / "tenants.yaml").write_text("tenants: {chat: {key-file: chat, priority: 10}, batch: {key-file: batch}}")
    async with rig(tenants_file=tmp_path / "tenants.yaml") as it, await browser.new_page() as page:
        await it.post(chat(), headers={"Authorization": "Bearer sk-chat"})
        it.script += [after(gate := asyncio.Event())] * 3
        jobs = [chat(letter * 2000) for letter in "abc"]
        flood = asyncio.gather(*(it.post(job, headers={"Authorization": "Bearer sk-batch"}) for job in jobs))
        await page.goto(it.admin)
        cells = page.locator("#tenants tbody td:nth-child(-n+4)")  # Tenant, model, in flight, requests.
        await expect(cells).to_have_text(["batch", "\u2013", "3", "0", "chat", "demo", "0", "1"])
        gate.set()
        await flood
        await expect(cells).to_have_text(["batch", "demo", "0", "3", "chat", "demo", "0", "1"])
