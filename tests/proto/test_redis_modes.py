import pytest

from tests.support.events import intake
from tests.support.processes import Process, free_port, wait_until
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.redis_client import RedisSettings


@pytest.mark.parametrize("scheme", ["redis+sentinel", "redis-cluster"])
def test_their_urls_are_refused_by_name(scheme):
    with pytest.raises(UsageError, match="Redis Cluster and Sentinel are not supported"):
        RedisSettings(redis=f"{scheme}://a:1,b:1/0")


@pytest.mark.parametrize("mode", ["cluster", "sentinel"])
async def test_a_server_in_such_a_mode_is_refused_at_start(tmp_path, mode):
    port, config = free_port(), tmp_path / "redis.conf"
    cluster = f"cluster-enabled yes\ncluster-port {free_port()}\n" * (mode == "cluster")
    config.write_text(f"bind 127.0.0.1\nport {port}\n{cluster}")
    with Process("redis-server", config, *["--sentinel"] * (mode == "sentinel"), cwd=tmp_path) as server:
        wait_until(lambda: "Ready to accept" in server.output() or "Sentinel ID" in server.output())
        with pytest.raises(UsageError, match=f"in {mode} mode"):
            async with intake(redis=f"redis://127.0.0.1:{port}"):
                pass
