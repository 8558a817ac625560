"""Whose a folder is. Whoever made a ledger, a client bundle or a checkpoint could run code as its user."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from host_agent.errors import AgentError


def is_own(path: Path) -> bool:
    """False for one that does not exist."""
    try:
        if (owner := path.stat().st_uid) == os.getuid():
            return True
        # Some file systems show one owner for everything, or another number for this user.
        with tempfile.TemporaryFile(dir=path if path.is_dir() else path.parent) as probe:
            return os.fstat(probe.fileno()).st_uid == owner
    except OSError:
        return False


def require_own(*paths: Path) -> None:
    for path in paths:
        if path.exists() and not is_own(path):
            raise AgentError(
                f"{path} belongs to another user, so it is not trusted; choose another --run-id or --state-dir, "
                "or work on a copy of your own"
            )
