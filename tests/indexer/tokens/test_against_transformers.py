import copy
import json
import subprocess
from pathlib import Path

from tests.support.chats import PLAIN_CHATS, TEMPLATES, model_folder, smol_folder, text
from warmpod_indexer.tokens.loading import load_tokenizer
from warmpod_indexer.tokens.request import parse_request

ORACLE = Path(__file__).parents[3] / ".venv-oracle/bin/python"
COMPLETIONS = [
    {"prompt": "The tide comes in twice a day.", **options}
    for options in ({}, {"add_special_tokens": False}, {"truncate_prompt_tokens": 4}, {"truncate_prompt_tokens": 99})
]


def with_bos_and_eos(folder):
    """As Llama's tokenizers do, it adds special tokens to a text."""
    model_folder(folder, tokenizer_class="PreTrainedTokenizerFast")
    description = json.loads((folder / "tokenizer.json").read_text())
    start, end = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ("<|im_start|>", "<|im_end|>"))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    description["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, first, end],
        "pair": [first, second],
        "special_tokens": {
            name: {"id": name, "ids": [number], "tokens": [name]}
            for number, name in ((1, "<|im_start|>"), (2, "<|im_end|>"))
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def like_llama_2(folder, **config):
    """A SentencePiece vocabulary, in a file whose steps `transformers` replaces."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {"type": "BPE", "byte_fallback": True, "merges": [["▁", "a"], ["▁", "b"]]}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": pieces[number], **flags} for number in range(3)],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": model | {"vocab": {piece: number for number, piece in enumerate(pieces)}},
    }
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **config}))
    return folder


def as_vllm_gives_it(body, template):
    """What vLLM hands to `transformers`. `make test-vllm` checks that step against vLLM itself."""
    body = copy.deepcopy(body)
    for message in body["messages"]:
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            call["function"] = {key: call["function"][key] for key in ("arguments", "name")}
            call["type"] = call.pop("type")
        if template == "content_parts" and message["role"] != "tool":
            message["content"] = [text(message["content"])]
    return body


def test_text_and_ids_equal_those_of_transformers(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }} tools"}]
    folders = {name: model_folder(tmp_path / name, template) for name, template in TEMPLATES.items()}
    folders["own"] = smol_folder()
    cases = [(folders[kind], body, as_vllm_gives_it(body, kind)) for kind in folders for body in PLAIN_CHATS.values()]
    by_name = model_folder(tmp_path / "named", chat_template=named)
    cases += [(by_name, PLAIN_CHATS[name], PLAIN_CHATS[name]) for name in ("one question", "tools")]
    cases += [
        (folder, body, body) for folder in (smol_folder(), with_bos_and_eos(tmp_path / "bos")) for body in COMPLETIONS
    ]
    for number, config in enumerate(({}, {"legacy": True}, {"add_prefix_space": False})):
        folder = like_llama_2(tmp_path / f"llama{number}", **config)
        cases += [(folder, {"prompt": prompt}, {"prompt": prompt}) for prompt in ("a b</s>a", " a<s> b")]
    only_in_config = {
        "pad_token": "<pad>",
        "eos_token": "<0x41>",
        "bos_token": "<go>",
        "additional_special_tokens": ["<x>"],
    }
    folder = like_llama_2(tmp_path / "specials", tokenizer_class="PreTrainedTokenizerFast", **only_in_config)
    cases.append((folder, *[{"prompt": "<go>a<pad>b<0x41><x></s>"}] * 2))

    jobs = json.dumps([(str(folder), theirs) for folder, _, theirs in cases])
    script = Path(__file__).with_name("oracle.py")
    answers = json.loads(
        subprocess.run([ORACLE, script], input=jobs, text=True, stdout=subprocess.PIPE, check=True).stdout
    )

    tokenizers = {folder: load_tokenizer(str(folder)) for folder in {case[0] for case in cases}}
    for (folder, body, _), answer in zip(cases, answers, strict=True):
        request = parse_request("/tokenize", json.dumps(body).encode(), default_model="m")
        if "text" in answer:
            assert tokenizers[folder].render(request) == answer["text"], (folder.name, body)
        assert tokenizers[folder].tokenize(request).tolist() == answer["ids"], (folder.name, body)
