"""Gets a tokenizer from a folder or the Hub. This blocks, so servers call it in a thread. No model code is run."""

import importlib.util
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from tokenizers import AddedToken, CompiledTokenizer, Tokenizer
from xxhash import xxh3_128_hexdigest

from warmpod_indexer.tokens.demo import DEMO_MODEL, demo_tokenizer
from warmpod_indexer.tokens.model import ChatEncoder, ModelTokenizer
from warmpod_indexer.tokens.rebuilding import as_transformers_loads_it
from warmpod_indexer.tokens.rules import MISTRAL_FORMAT
from warmpod_indexer.tokens.template import NO_TEMPLATES, ChatTemplate, ChatTemplates
from warmpod_proto.runtime.errors import UsageError

log = logging.getLogger(__name__)

_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "config.json",
    "generation_config.json",
    "params.json",
    "tekken.json",
    "tokenizer.model.v*",
]
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which `transformers` gives ids to those that the vocabulary lacks.
_USUAL_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class TokenizerUnavailable(UsageError):
    def __init__(self, source: str, cause: str) -> None:
        super().__init__(f"cannot load the tokenizer of {source}: {cause}")


def load_tokenizer(source: str, rebuild: bool = True) -> ModelTokenizer:
    """`source` is `demo`, a folder, or a name on the Hub. Raises `TokenizerUnavailable`.

    With `rebuild`, the splitting rules are those that `transformers` would use, and otherwise the file's own.
    """
    # The library's worker threads spend more CPU than they save, and take it from the event loop.
    tokenizers.set_max_threads(1)
    if source == DEMO_MODEL:
        return demo_tokenizer()
    try:
        folder = _folder(source)
        if not (folder / "tokenizer.json").is_file():
            raise TokenizerUnavailable(source, "it has no tokenizer.json")
        return _load(folder, rebuild)
    except TemplateError as error:
        raise TokenizerUnavailable(source, f"its chat template is not valid Jinja: {error}") from None
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise TokenizerUnavailable(source, _first_line(error)) from None


def is_path(source: str) -> bool:
    """Whether it cannot be a name on the Hub."""
    return source.startswith(("/", ".", "~")) or source.count("/") > 1


def _folder(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if is_path(source):
        raise TokenizerUnavailable(source, "there is no such folder here")
    # The Hub's client is slow to import, and a folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(source, allow_patterns=_FILES))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        raise TokenizerUnavailable(source, f"it is no folder, and the Hub said: {_first_line(error)}") from None


def _load(folder: Path, rebuild: bool) -> ModelTokenizer:
    config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    model_config = _read_json(folder / "config.json")
    names = (name for name in (*_USUAL_SPECIAL_TOKENS, *config) if name.endswith("_token"))
    special = {name: text for name in names if (text := _token_text(config.get(name)))}
    description = (folder / "tokenizer.json").read_text(encoding="utf-8")
    if rebuild:
        description = as_transformers_loads_it(description, config, model_config.get("model_type"))
    tokenizer = Tokenizer.from_str(description)
    tokenizer.padding = tokenizer.truncation = None
    compiled = _with_configured_tokens(tokenizer, config, special.values())

    ends = (_read_json(folder / "generation_config.json") or model_config).get("eos_token_id")
    eos_ids = [*(ends if isinstance(ends, list) else [ends]), compiled.token_to_id(special.get("eos_token", ""))]
    templates = {name: ChatTemplate(text, special) for name, text in _template_sources(folder, config).items()}
    mistral_file = _mistral_file(folder)
    kinds = [
        model_config.get("model_type"),
        *(model_config.get("architectures") or ()),
        mistral_file and MISTRAL_FORMAT,
    ]
    return ModelTokenizer(
        compiled,
        # Engines do not use the template that such a repository may hold as well.
        NO_TEMPLATES if mistral_file else ChatTemplates(templates),
        (token for token in eos_ids if isinstance(token, int) and token >= 0),
        (kind for kind in kinds if isinstance(kind, str)),
        _mistral_chats(mistral_file) if mistral_file else None,
        xxh3_128_hexdigest(description.encode(errors="surrogatepass") + json.dumps(config).encode()),
    )


def _mistral_file(folder: Path) -> Path | None:
    """Mistral's own tokenizer, if the weights are in Mistral's own format too."""
    # A download leaves the weights out, so the file that describes them stands in for them.
    if not (folder / "params.json").is_file() and not any(folder.glob("consolidated*.safetensors")):
        return None
    return next(folder.glob("tekken.json"), None) or max(folder.glob("tokenizer.model.v*"), default=None)


def _mistral_chats(file: Path) -> ChatEncoder | None:
    if importlib.util.find_spec("mistral_common") is None:
        return None
    try:
        from warmpod_indexer.tokens.mistral import MistralChats

        return MistralChats(file).encode
    except Exception as error:  # The library has errors of its own.
        log.warning("cannot load %s, so engines are asked for its chats: %s", file.name, _first_line(error))
        return None


def _with_configured_tokens(tokenizer: Tokenizer, config: dict[str, Any], named: Iterable[str]) -> CompiledTokenizer:
    """The config may list tokens that tokenizer.json lacks, and its flags win."""
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0]))
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{key: token[key] for key in _TOKEN_FLAGS if key in token})
            for _, token in listed
        ]
    )
    compiled = tokenizer.compile()
    added = {token.content for token in compiled.added_tokens.values()}
    more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    texts = dict.fromkeys([*named, *map(_token_text, more.values() if isinstance(more, dict) else more)])
    missing = [AddedToken(text, normalized=False, special=True) for text in texts if text and text not in added]
    if not missing:
        return compiled
    tokenizer.add_tokens(missing)
    return tokenizer.compile()


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _template_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    sources = {name: path.read_text(encoding="utf-8") for name, path in files.items() if path.is_file()}
    if not sources and (stated := config.get("chat_template")):
        entries = [{"name": "default", "template": stated}] if isinstance(stated, str) else stated
        sources = {entry["name"]: entry["template"] for entry in entries if entry["name"] in files}
    if processor := _read_json(folder / "chat_template.json").get("chat_template"):
        sources = {"default": processor, **sources, "processor": processor}
    return sources


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from None


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
