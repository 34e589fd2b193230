"""The demo's traffic: people who each paste a document, then ask questions about it."""

import random
from dataclasses import dataclass

_WORDS = (
    "the order left our store on monday and the invoice lists three items with a refund due for one late parcel "
    "that support must trace before the customer calls again about price size colour stock or delivery"
)
_QUESTIONS = ("Summarise this.", "What is due?", "Who must act next?", "Draft a short reply.", "What is missing?")


@dataclass(frozen=True)
class Shape:
    conversations: int
    at_once: int
    turns: int
    system_words: int
    document_words: int
    answer_tokens: int
    adapters: tuple[str, ...] = ()

    @property
    def requests(self) -> int:
        return self.conversations * self.turns


TIMED = Shape(24, 8, 5, system_words=200, document_words=1200, answer_tokens=16, adapters=("support", "sales"))
# Answers are long enough for other people's documents to arrive while they stream.
SPLIT = Shape(24, 8, 3, system_words=200, document_words=1200, answer_tokens=100)
# A real model on a laptop's CPU reads a few hundred tokens a second.
REAL = Shape(3, 1, 3, system_words=20, document_words=400, answer_tokens=8)


@dataclass(frozen=True)
class Conversation:
    model: str
    system: str
    questions: tuple[str, ...]
    pauses: tuple[float, ...]
    """Seconds before each question. They keep round robin from falling into step with the conversations."""


def conversations(shape: Shape, base_model: str) -> list[Conversation]:
    """The same list on every call."""
    chance = random.Random(0)

    def text(words: int) -> str:
        return " ".join(chance.choices(_WORDS.split(), k=words))

    models = (base_model, *shape.adapters)
    system = f"You answer questions about documents. Background: {text(shape.system_words)}."
    return [
        Conversation(
            models[number % len(models)],
            system,
            (f"{text(shape.document_words)}\n{_QUESTIONS[0]}", *_QUESTIONS[1 : shape.turns]),
            tuple(chance.uniform(0, 0.2) for _ in range(shape.turns)),
        )
        for number in range(shape.conversations)
    ]
