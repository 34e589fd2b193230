import socket

import pytest

from tests.support.processes import free_address, free_endpoint, warmpod
from warmpod.cli import run
from warmpod.commands import COMMANDS

WORKER = ["worker", "--model", "demo", "--backend", "timed"]


def refusal(*arguments):
    with warmpod(*arguments, "--log-level", "error") as process:
        assert process.wait() == 2
        (line,) = process.output().splitlines()
        return line


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    assert run([command, "--help"]) == 0
    assert "--config" in capsys.readouterr().out


def test_a_misspelt_flag_gets_the_nearest_one():
    assert "--policy" in refusal("router", "--polcy", "fastest")


def test_a_missing_config_file_is_named(tmp_path):
    assert f"cannot read {tmp_path}/none.yaml" in refusal("indexer", "--config", tmp_path / "none.yaml")


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (["indexer"], "--http"),
        (["indexer"], "--grpc"),
        (["indexer"], "--events"),
        (["router"], "--listen"),
        (["router"], "--admin"),
        (WORKER, "--listen"),
        (WORKER, "--events"),
        (["demo"], "--listen"),
    ],
)
def test_a_taken_port_gives_one_clear_line(command, flag):
    listeners = {
        "indexer": {"--http": free_address(), "--grpc": free_address(), "--events": free_endpoint()},
        "router": {"--listen": free_address(), "--admin": free_address(), "--events": free_endpoint()},
        "worker": {"--listen": free_address(), "--events": free_endpoint()},
        "demo": {"--listen": free_address()},
    }[command[0]]
    if command == ["router"]:
        listeners["--pod"] = f"http://{free_address()}"
    port = int(listeners[flag].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)):
        line = refusal(*command, *(word for pair in listeners.items() for word in pair))
    assert f"{port}: address already in use" in line
    assert flag in line
