"""Adapters that come and go while a real, tiny model serves."""

import asyncio
import io
import json
import shutil
import tempfile
import weakref

import aiohttp
import pytest
import torch
from safetensors.torch import load_file, save

from tests.worker.serving import serving, until
from warmpod_worker import AdapterBuffer, AdapterError
from warmpod_worker.backend import ADAPTER_FILES

PROMPT = list(range(30, 50))
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def shelf(models, tmp_path):
    for name in "ab":
        shutil.copytree(models / "llama3" / name, tmp_path / "shelf" / name)
    return tmp_path / "shelf"


@pytest.fixture
async def pod(models, shelf):
    options = {"backend": "torch", "tokenizer": "demo", "threads": 1, "served_model_name": ("base",)}
    async with serving(
        str(models / "llama3"), adapter_routes=True, adapter_dir=shelf, max_adapter_mib=1, **options
    ) as pod:
        yield pod


async def answer(pod, model):
    status, body = await pod.post("/v1/completions", model=model, prompt=PROMPT, temperature=0, ignore_eos=True)
    assert status == 200, body
    return body["choices"][0]["text"], body["usage"]["prompt_tokens_details"]["cached_tokens"]


async def upload(pod, **parts):
    form = aiohttp.FormData(default_to_multipart=True)
    for name, content in parts.items():
        form.add_field(name, content, filename=None if isinstance(content, str) else "secret.bin")
    async with pod.http.post("/v1/load_lora_adapter", data=form) as response:
        return response.status, await response.text()


def files(folder):
    return [(folder / name).read_bytes() for name in ADAPTER_FILES]


async def test_a_path_a_buffer_and_an_upload_give_the_same_adapter(pod, shelf, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")  # An upload must not need the disk.
    config, weights = files(shelf / "a")
    assert (await pod.post("/v1/load_lora_adapter", lora_name="path", lora_path="a"))[0] == 200
    assert (await upload(pod, lora_name="upload", adapter_config=config, adapter_model=weights))[0] == 200
    wiped = bytearray(weights)
    await pod.worker.load_adapter("buffer", AdapterBuffer(wiped, json.loads(config), "vault:a"))
    wiped.clear()
    (shelf / "a" / ADAPTER_FILES[1]).write_bytes(b"")

    base, *adapted = await asyncio.gather(*(answer(pod, name) for name in ("base", "path", "upload", "buffer")))
    assert len(set(adapted)) == 1
    assert base not in adapted
    cards = {card["id"]: (card["parent"], card["root"]) for card in (await pod.get("/v1/models"))["data"][1:]}
    roots = {"path": str(shelf / "a"), "upload": "upload:secret.bin", "buffer": "vault:a"}
    assert cards == {name: ("base", root) for name, root in roots.items()}


async def test_unloading_drains_then_frees_and_a_reload_starts_cold(pod, shelf):
    await pod.worker.load_adapter("x", shelf / "a")
    await pod.worker.load_adapter("b", shelf / "b")
    (with_a, _), (with_b, _) = await answer(pod, "x"), await answer(pod, "b")
    assert await answer(pod, "x") == (with_a, 16)
    memory = weakref.ref(next(iter(pod.worker.backend._adapters[pod.worker.adapter_for("x")].values())).up)

    go_on, run = asyncio.Semaphore(0), pod.worker.backend.run

    async def gated(batch):
        async with go_on:
            return await run(batch)

    pod.worker.backend.run = gated
    running = asyncio.create_task(answer(pod, "x"))
    await until(lambda: pod.worker.scheduler.running)
    assert (await pod.post("/v1/unload_lora_adapter", lora_name="x"))[0] == 200
    assert (await pod.post("/v1/completions", model="x", prompt=PROMPT))[0] == 404
    reloading = asyncio.create_task(pod.worker.load_adapter("x", shelf / "b"))
    assert memory() is not None
    go_on.release()
    assert await running == (with_a, 16)
    await reloading

    assert memory() is None
    events = await pod.events()
    stored = [each for event in events if event.get("lora_name") == "x" for each in event["block_hashes"]]
    assert sorted(events[-1]["block_hashes"]) == sorted(stored)
    assert events[-1]["type"] == "BlockRemoved"
    assert with_a != with_b
    assert await answer(pod, "x") == (with_b, 0)


def changed(**tensors):
    def change(config, weights):
        merged = weights | {
            name if "." in name else f"{Q}.lora_{name}.weight": value for name, value in tensors.items()
        }
        return config, save({name: tensor for name, tensor in merged.items() if tensor is not None})

    return change


def configured(**keys):
    return lambda config, weights: (config | keys, save(weights))


def header(entries, data=b""):
    text = json.dumps(entries).encode()
    return lambda config, _: (config, len(text).to_bytes(8, "little") + text + data)


BROKEN = {
    "v_proj.lora_B.weight' is truncated": lambda config, weights: (config, save(weights)[:-5]),
    "is truncated: it ends within its header": lambda config, weights: (config, save(weights)[:40]),
    "after 0 bytes": lambda config, _: (config, b""),
    "is not a safetensors file": lambda config, _: (config, b"PK\x03\x04 a pickled checkpoint"),
    "no valid safetensors header": header([1]),
    "'t' is not described properly": header({"t": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]}}),
    "'u' overlaps": header({name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} for name in "tu"}, b"1234"),
    "no LoRA tensor": header({}),
    "q_proj.lora_A.weight' has the shape [4, 47], where [4, 48]": changed(A=torch.zeros(4, 47)),
    "q_proj.lora_A.weight' lacks its other half": changed(B=None),
    "q_proj.lora_B.weight' holds NaN": changed(B=torch.full((48, 4), torch.nan)),
    "layers.9.mlp.up_proj.lora_A.weight' targets no": changed(
        **{"model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(1)}
    ),
    "lm_head.weight' is no lora_A": changed(**{"base_model.model.lm_head.weight": torch.ones(1)}),
    "where [8, 48] is needed": configured(r=8),
    "use_dora is not supported": configured(use_dora=True),
    "only LORA is supported": configured(peft_type="IA3"),
    "changes the base model": configured(init_lora_weights="pissa_niter_4"),
    "$.lora_alpha": configured(lora_alpha=None),
}


async def test_a_bad_adapter_is_refused_by_name_and_changes_nothing(pod, shelf):
    await pod.worker.load_adapter("a", shelf / "a")
    text, _ = await answer(pod, "a")
    (shelf / "bad").mkdir()
    good = json.loads(files(shelf / "a")[0]), load_file(shelf / "a" / ADAPTER_FILES[1])
    for fault, spoil in BROKEN.items():
        config, weights = spoil(*good)
        for name, content in zip(ADAPTER_FILES, (json.dumps(config).encode(), weights), strict=True):
            (shelf / "bad" / name).write_bytes(content)
        status, body = await pod.post("/v1/load_lora_adapter", lora_name="bad", lora_path=str(shelf / "bad"))
        with pytest.raises(AdapterError) as refusal:
            await pod.worker.load_adapter("bad", AdapterBuffer(weights, config, "vault:bad"))
        assert status == 400
        for message, label in ((body["error"]["message"], f"{shelf}/bad/adapter_"), (str(refusal.value), "vault:bad")):
            assert fault in message
            assert label in message
    for name, path in (("a", "b"), ("base", "b"), ("", "b"), ("x\ny", "b"), ("new", "missing"), ("new", None)):
        assert (await pod.post("/v1/load_lora_adapter", lora_name=name, lora_path=path))[0] == 400
    assert (await pod.post("/v1/unload_lora_adapter", lora_name="bad"))[0] == 404
    assert [card["id"] for card in (await pod.get("/v1/models"))["data"]] == ["base", "a"]
    assert await answer(pod, "a") == (text, 16)


async def test_two_loads_of_one_name_at_once_admit_one(pod, shelf):
    results = await asyncio.gather(
        *(pod.worker.load_adapter("x", shelf / name) for name in "ab"), return_exceptions=True
    )
    assert [type(result) for result in results] == [type(None), AdapterError]


async def test_paths_stay_in_the_adapter_folder(pod, shelf):
    outside = shutil.copytree(shelf / "a", shelf.with_name("shelf-next-door"))
    (shelf / "link").symlink_to(outside)
    (shelf / "b" / ADAPTER_FILES[1]).unlink()
    (shelf / "b" / ADAPTER_FILES[1]).symlink_to(outside / ADAPTER_FILES[1])
    for path in (str(outside), "../shelf-next-door", "link", "b", "a\0"):
        assert (await pod.post("/v1/load_lora_adapter", lora_name="x", lora_path=path))[0] == 403
    assert (await pod.post("/v1/load_lora_adapter", lora_name="x", lora_path="a" * 5000))[0] == 400


async def test_bad_uploads(pod):
    assert (await upload(pod, lora_name="x", adapter_config=b"{}", adapter_model=bytes(2**20)))[0] == 413
    assert "no part named 'adapter_config'" in (await upload(pod, lora_name="x", adapter_model=b"1"))[1]
    assert (await upload(pod, lora_name="x", other=b"1"))[0] == 400
    for content_type in ("multipart/form-data; boundary=x", "multipart/form-data", "application/json"):
        async with pod.http.post(
            "/v1/load_lora_adapter", data=b"--x\r\nhalf", headers={"Content-Type": content_type}
        ) as cut:
            assert cut.status == 400


async def test_the_routes_are_off_by_default_and_paths_need_a_folder(models, shelf):
    async with serving() as pod:
        for route in ("load", "unload"):
            status, body = await pod.post(f"/v1/{route}_lora_adapter", lora_name="a")
            assert (status, "--adapter-routes" in body["error"]["message"]) == (404, True)
    async with serving(str(models / "llama3"), backend="torch", tokenizer="demo", adapter_routes=True) as pod:
        assert (await pod.post("/v1/load_lora_adapter", lora_name="a", lora_path=str(shelf / "a")))[0] == 403


async def test_an_upload_may_be_larger_than_any_other_body():
    async with serving(adapter_routes=True) as pod:
        assert (await upload(pod, lora_name="x", adapter_config=b"{}", adapter_model=io.BytesIO(bytes(33 << 20))))[
            0
        ] == 200
