from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from warmpod_proto.kv.framing import make_topic
from warmpod_proto.kv.publisher import PublisherSettings
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import UsageError
from warmpod_worker.engine.cost_model import CostSettings

_LISTEN = Address("127.0.0.1", 8000)


@dataclass(frozen=True)
class AdapterOption:
    name: str
    folder: Path | None = None

    METAVAR = "NAME[=DIR]"

    @classmethod
    def parse(cls, text: str) -> Self:
        name, equals, folder = text.partition("=")
        if not name or (equals and not folder):
            raise ValueError(f"expected NAME or NAME=DIR, not {text!r}")
        return cls(name, Path(folder).expanduser() if folder else None)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(PublisherSettings, CostSettings):
    model: Annotated[str, "A Hub name or a folder. `demo` is a built-in tokenizer for the timed back end."]
    listen: Annotated[Address, "The address of the OpenAI API."] = _LISTEN
    backend: Annotated[
        Literal["torch", "timed"], "`torch` runs the model. `timed` sleeps by a cost model, and answers with filler."
    ] = "torch"
    served_model_name: Annotated[tuple[str, ...], "A name for clients to use, in place of --model."] = ()
    tokenizer: Annotated[str | None, "A Hub name or folder to take the tokenizer from, in place of --model."] = None
    api_key_file: Annotated[Path | None, "File of bearer tokens, one a line. Routes under /v1 then need one."] = None

    block_size: Annotated[int, "Tokens in a cache block.", "positive"] = 16
    cache_tokens: Annotated[
        int | None, "Tokens in the KV cache. By default what fits in --cache-mib, or 1,000,000 if timed.", "positive"
    ] = None
    cache_mib: Annotated[int, "Memory for the KV cache on the torch back end, in MiB.", "positive"] = 1024
    kv_layout: Annotated[
        Literal["unified", "per-sequence"], "One pool of blocks for all sequences, or a contiguous slot for each."
    ] = "unified"
    max_model_len: Annotated[
        int | None, "The most tokens in a prompt and its output. By default, what model and cache allow.", "positive"
    ] = None
    max_sequences: Annotated[
        int | None, "How many requests run at once. By default 256, or 8 slots in the per-sequence layout.", "positive"
    ] = None
    prefill_tokens: Annotated[
        int | None, "The most prompt tokens computed in one step. By default 512, or 8,192 if timed.", "positive"
    ] = None
    prefix_caching: Annotated[bool, "Reuse the KV cache of earlier requests."] = True
    prompt_tokens_details: Annotated[bool, "Report cached_tokens in usage."] = True
    reset_route: Annotated[bool, "Serve POST /reset_prefix_cache."] = False
    kv_transfer: Annotated[bool, "Take either leg of a split request, by vLLM's kv_transfer_params. Timed only."] = (
        False
    )

    adapter: Annotated[tuple[AdapterOption, ...], "A LoRA adapter to load at start. If timed, a name is enough."] = ()
    adapter_routes: Annotated[bool, "Serve /v1/load_lora_adapter and /v1/unload_lora_adapter."] = False
    adapter_dir: Annotated[Path | None, "The folder that those routes may load from. Without it, only uploads."] = None
    max_adapter_mib: Annotated[int, "The largest adapter upload, in MiB.", "positive"] = 512
    max_adapters: Annotated[int | None, "How many adapters one batch may use. By default, any.", "positive"] = None

    device: Annotated[str, "Where torch computes: cpu, cuda or cuda:N."] = "cpu"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], "`auto` is float32 on the CPU, else the checkpoint's."
    ] = "auto"
    threads: Annotated[int | None, "CPU threads for torch. By default, one for each core.", "positive"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all((self.model, *self.served_model_name)):
            raise UsageError("--model and --served-model-name cannot be empty")
        if self.adapter_dir and not self.adapter_routes:
            raise UsageError("--adapter-dir has no effect without --adapter-routes")
        if self.adapter_dir and not self.adapter_dir.is_dir():
            raise UsageError(f"--adapter-dir {self.adapter_dir} is not a folder")
        if self.kv_transfer and not (self.timed and self.kv_layout == "unified"):
            raise UsageError("--kv-transfer needs --backend timed and --kv-layout unified: no real KV cache is sent")
        if self.replay and not (self.events or self.events_to):
            raise UsageError("--replay needs --events or --events-to")

    @property
    def timed(self) -> bool:
        return self.backend == "timed"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name)) or (self.model,)

    @property
    def tokenizer_source(self) -> str:
        return self.tokenizer or self.model

    @property
    def event_topic(self) -> str:
        return make_topic(str(self.listen), self.names[0]).decode() if self.topic is None else self.topic

    @property
    def sequence_limit(self) -> int:
        return self.max_sequences or (256 if self.kv_layout == "unified" else 8)

    @property
    def prefill_limit(self) -> int:
        return self.prefill_tokens or (8192 if self.timed else 512)
