"""Small records about logs, in the run's folder. They must outlast a launch that made no checkpoint.

Where that folder cannot be reached or is full, they are lost, and a log begins anew.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from bridge_client._protocol import environment, privacy
from bridge_client._protocol.fingerprints import digest


def read(*key: object) -> Any:
    """None where there is none."""
    with contextlib.suppress(OSError, ValueError), open(_path(key)) as file:
        return json.load(file)
    return None


def write(value: Any, *key: object) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), privacy.PRIVATE)
        with open(partial := f"{path}.{os.urandom(4).hex()}", "w", opener=privacy.opener) as file:
            json.dump(value, file)
        os.replace(partial, path)


def _path(key: object) -> str:
    # A run that begins anew may have the name of an earlier one.
    return os.path.join(os.environ[environment.RUN_FOLDER], "logs", digest(os.environ.get(environment.RUN_BEGAN), key))
