"""Chats for Mistral's own repositories, which vLLM renders with `mistral_common`. It needs the `mistral` extra."""

from array import array
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from warmpod_indexer.prompt import TokenIds
from warmpod_indexer.tokens.conversation import has_media, reasoning_of, shown_tools
from warmpod_indexer.tokens.request import CannotRender, Fields, switch

_CALL_ID_LENGTH = 9
_FIRST_VERSION_WITH_EFFORT = 15


class MistralChats:
    def __init__(self, file: Path) -> None:
        self._tokenizer = MistralTokenizer.from_file(file, mode=ValidationMode.test)

    def encode(self, chat: Fields) -> TokenIds:
        """Raises `CannotRender`."""
        if has_media(chat["messages"]):  # The library would fetch a picture's URL.
            raise CannotRender("Only text is supported.", "messages")
        takes_effort = int(self._tokenizer.version.value.removeprefix("v")) >= _FIRST_VERSION_WITH_EFFORT
        try:
            request = ChatCompletionRequest.from_openai(
                list(map(_message, chat["messages"])),
                shown_tools(chat.get("tools")),
                continue_final_message=switch(chat, "continue_final_message", False),
                reasoning_effort=chat.get("reasoning_effort") if takes_effort else None,
            )
            return array("Q", self._tokenizer.encode_chat_completion(request).tokens)
        except Exception as error:  # It has errors of its own, and lets pydantic's and failed assertions through.
            raise CannotRender(f"Mistral's tokenizer refused the messages: {type(error).__name__}.") from None


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Mistral's models know call ids of nine characters, so vLLM keeps the last nine."""
    message = {key: value for key, value in given.items() if key != "reasoning_content"}
    if (reasoning := reasoning_of(given)) is not None:
        message["reasoning"] = reasoning
    if "tool_call_id" in message:
        message["tool_call_id"] = message["tool_call_id"][-_CALL_ID_LENGTH:]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"id": call["id"][-_CALL_ID_LENGTH:]} for call in calls]
    return message
