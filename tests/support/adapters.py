"""What `--adapter-source` must do before any real engine."""

import openai
import pytest

from tests.support.calls import call
from tests.support.processes import free_address, wait_until, warmpod


def check_adapter_sources(url, folders, *flags, hit_after_reload=96):
    """The engine has two seats, and its own adapter `theirs`. `folders` has the adapters a, b and c."""
    listen, admin = free_address(), free_address()
    sources = [f"--adapter-source={name}={path}" for name, path in {**folders, "broken": "/no/such/folder"}.items()]
    with (
        warmpod("router", "--pod", url, "--listen", listen, "--admin", admin, *sources, *flags) as router,
        openai.OpenAI(base_url=f"http://{listen}/v1", api_key="-", max_retries=0) as client,
    ):
        router.wait_for(f"http://{admin}/readyz")

        def hits(name):
            """The predicted hit, and the reported one."""
            raw = client.completions.with_raw_response.create(model=name, prompt=[*range(100, 200)], max_tokens=2)
            details = raw.parse().usage.prompt_tokens_details
            return int(raw.headers["x-warmpod-cached-tokens"]), details.cached_tokens if details else 0

        def loaded():
            return {model["id"] for model in call(f"{url}/v1/models").body["data"] if model.get("parent")}

        assert {*folders} <= {model.id for model in client.models.list()}
        assert loaded() == {"theirs"}
        for name in folders:
            assert hits(name) == (0, 0)
            wait_until(lambda name=name: hits(name) == (96, 96), "an exact hit")
        assert len(loaded()) == 3
        assert {"theirs", "c"} <= loaded()
        (unloaded,) = folders.keys() - loaded()
        assert hits(unloaded) == (96, hit_after_reload)
        assert hits(unloaded) == (96, 96)
        with pytest.raises(openai.InternalServerError, match="could not be loaded: on pod") as refusal:
            hits("broken")
        print(refusal.value.message)
        assert "theirs" in loaded()
