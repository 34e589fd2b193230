"""llama.cpp's real server, from the folder that `make llama-cpp` fills."""

import subprocess
from pathlib import Path

from tests.support.chats import smol_folder
from tests.support.processes import Process, free_address

INSTALLED = Path(__file__).parents[2] / ".venv-llama-cpp"
MODEL = "tiny"


class LlamaServer(Process):
    def __init__(self, model_file, *flags):
        self.id = free_address()
        self.url = f"http://{self.id}"
        host, port = self.id.split(":")
        super().__init__(
            *(INSTALLED / "server/bin/llama-server", "--model", model_file, "--alias", MODEL),
            *("--host", host, "--port", port, "--threads", 1, "--offline", *flags),
        )

    def ready(self):
        return self.wait_for(f"{self.url}/health")


def write_model(path):
    script = Path(__file__).with_name("write_model.py")
    subprocess.run([INSTALLED / "bin/python", script, smol_folder(), path], check=True)
    return path
