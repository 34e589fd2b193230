"""vLLM's routes that load and unload adapters, with uploads added."""

import asyncio
import os
from pathlib import Path

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.backend import ADAPTER_FILES, AdapterBuffer, AdapterError, AdapterSource
from warmpod_worker.settings import WorkerSettings
from warmpod_worker.worker import Worker

_PARTS = ("lora_name", "adapter_config", "adapter_model")
_UPLOADS_AT_ONCE = 4


class _Named(msgspec.Struct):
    lora_name: str
    lora_path: str | None = None


class AdapterRoutes:
    def __init__(self, settings: WorkerSettings, worker: Worker) -> None:
        self._settings = settings
        self._worker = worker
        self._uploads = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    async def load(self, request: web.Request) -> web.Response:
        self._check_enabled()
        if request.content_type == "multipart/form-data":
            async with self._uploads:
                return await self._load(*await self._read_upload(request))
        body = await _read_json(request)
        return await self._load(body.lora_name, await asyncio.to_thread(self._confined, body.lora_path))

    async def _load(self, name: str, source: AdapterSource | None) -> web.Response:
        try:
            await self._worker.load_adapter(name, source)
        except AdapterError as error:
            raise ApiError(400, f"Cannot load the adapter: {error}.") from None
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request: web.Request) -> web.Response:
        self._check_enabled()
        name = (await _read_json(request)).lora_name
        try:
            await self._worker.unload_adapter(name)
        except AdapterError as error:
            raise ApiError(404, f"Cannot unload: {error}.", code="model_not_found", param="lora_name") from None
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    def _check_enabled(self) -> None:
        if not self._settings.adapter_routes:
            raise ApiError(404, "This route is off. Start the worker with --adapter-routes.")

    def _confined(self, given: str | None) -> Path | None:
        """The folder, if it and its files lie in --adapter-dir once links are followed."""
        if given is None:
            return None
        if self._settings.adapter_dir is None:
            if self._settings.timed:
                return Path(given)  # It is only ever shown as the adapter's root.
            raise ApiError(403, "Loading from a path is off. Upload the adapter, or set --adapter-dir.")
        root = self._settings.adapter_dir.resolve()
        if "\0" not in given:
            folder = Path(os.path.realpath(root / given))
            if all(Path(os.path.realpath(folder / name)).is_relative_to(root) for name in (".", *ADAPTER_FILES)):
                return folder
        raise ApiError(403, "`lora_path` leads outside the worker's --adapter-dir.", param="lora_path")

    async def _read_upload(self, request: web.Request) -> tuple[str, AdapterBuffer]:
        """Keeps the parts in memory, where `request.post()` would write them to temporary files."""
        parts: dict[str, bytearray] = {}
        room, label = self._settings.max_adapter_mib << 20, "upload"
        try:
            async for part in await request.multipart():
                if not isinstance(part, BodyPartReader) or part.name not in _PARTS or part.name in parts:
                    raise ApiError(400, f"An upload has each of these parts once, and no other: {', '.join(_PARTS)}.")
                content = parts[part.name] = bytearray()
                while chunk := await part.read_chunk(1 << 16):
                    content += chunk
                    if (room := room - len(chunk)) < 0:
                        raise ApiError(413, f"The upload is over --max-adapter-mib {self._settings.max_adapter_mib}.")
                if part.name == "adapter_model" and part.filename and part.filename.isprintable():
                    label = f"upload:{part.filename[:200]}"
            name = parts["lora_name"].decode()
            return name, AdapterBuffer(parts["adapter_model"], bytes(parts["adapter_config"]), label)
        except KeyError as error:
            raise ApiError(400, f"The upload has no part named {error}.") from None
        except (ValueError, AssertionError, HttpProcessingError) as error:
            raise ApiError(400, f"The upload is not valid multipart/form-data: {error}") from None


async def _read_json(request: web.Request) -> _Named:
    try:
        return msgspec.json.decode(await request.read(), type=_Named)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid: {error}") from None
