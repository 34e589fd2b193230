import json
import logging

from warmpod.logs import JsonFormatter, TextFormatter

FORGED = "model\n12:00:00 error   \x1b[31mforged"


def record():
    return logging.makeLogRecord(
        {"msg": "no pod serves %s", "args": (FORGED,), "levelname": "INFO", "request_id": "r1"}
    )


def test_outside_text_cannot_forge_a_text_line():
    line = TextFormatter().format(record())
    assert line.endswith(r"no pod serves model\n12:00:00 error   \x1b[31mforged request_id=r1")


def test_a_json_line_keeps_the_text_and_the_request_id():
    line = JsonFormatter().format(record())
    entry = json.loads(line)
    assert "\n" not in line
    assert (entry["message"], entry["level"], entry["request_id"]) == (f"no pod serves {FORGED}", "info", "r1")
