"""The secret behind the salts of `isolate-cache`. It outlives keys, so a rotated key keeps its cache."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import read_secrets

log = logging.getLogger(__name__)


def salt_secret(given: Path | None, tenants_file: Path) -> str:
    """Without a file of the user's, one is made beside the tenants file."""
    path = given or tenants_file.with_name(f"{tenants_file.name}.salt")
    if given is None and not path.exists():
        try:
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)  # Of two routers that start together, only one succeeds.
        except OSError as error:
            raise UsageError(
                f"isolate-cache needs a secret, and {path} cannot be made: {error.strerror}. "
                "Give a file with one as --salt-secret-file."
            ) from None
        log.warning("made %s for isolate-cache. Every replica needs this same file, or they will share no cache", path)
    return read_secrets(path, "--salt-secret-file")[0]
