import pytest

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.security import BearerTokens, read_password, read_secrets

TEXT = "# Zoë's keys\r\n#\r\n#revoked\r\n\r\nfirst  # note\r\n  # old\r\nse#cond\t#note\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "latin-1"])
def test_comments_are_never_secrets(tmp_path, encoding):
    (path := tmp_path / "keys").write_bytes(TEXT.encode(encoding))
    assert read_secrets(path, "--keys") == ["first", "se#cond"]
    tokens = BearerTokens.followed(path, "--keys", Reloader(None))
    assert not any(tokens.match(f"Bearer {comment}") for comment in ("#", "#revoked", "revoked", "# old", "note"))


@pytest.mark.parametrize(
    ("text", "cause"), [("#revoked\n", "only comments"), (" \n", "is empty"), ("kéy\n", "printable ASCII")]
)
def test_a_file_without_a_usable_secret_is_refused_by_cause(tmp_path, text, cause):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_secrets(path, "--keys")


@pytest.mark.parametrize(("text", "password"), [("#x7Q\n", "#x7Q"), ("# Redis\nx7Q # new\n", "x7Q")])
def test_a_lone_password_may_start_with_a_hash(tmp_path, text, password):
    (path := tmp_path / "password").write_text(text)
    assert read_password(path, "--password") == password
