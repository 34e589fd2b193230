"""Our prompts for all three APIs against vLLM's, under real models' templates."""

import gzip
import json

import pytest

from tests.support.agents import AGENT_REQUESTS, PARITY_RECORDING, SPECIAL_TOKENS, digest, real_templates
from warmpod_indexer.engines.vllm import Vllm
from warmpod_indexer.tokens.request import CannotRender, parse_request
from warmpod_indexer.tokens.template import ChatTemplate, ChatTemplates

RECORDED = json.loads(gzip.decompress(PARITY_RECORDING.read_bytes()))
RULES = Vllm(version="0.32.0").rendering


@pytest.fixture(scope="module")
def sources():
    return real_templates()


def prompt(templates, path, body):
    try:
        chat = RULES.convert(parse_request(path, json.dumps(body).encode()), templates)
        template, variables = RULES.template_input(chat.fields, templates)
        return template.render(variables)
    except CannotRender:
        return None


@pytest.mark.parametrize("name", RECORDED)
def test_every_request_is_rendered_or_refused_as_vllm_did(sources, name):
    templates = ChatTemplates({"default": ChatTemplate(sources[name], SPECIAL_TOKENS)})
    ours = {case: (text := prompt(templates, *request)) and digest(text) for case, request in AGENT_REQUESTS.items()}
    assert ours == RECORDED[name]
    assert any(ours.values())
