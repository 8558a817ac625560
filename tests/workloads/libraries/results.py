"""How the scripts in this folder write what they found, to the last bit."""

import hashlib
import json
from pathlib import Path


def digest(*arrays):
    return hashlib.sha256(repr([array.tolist() for array in arrays]).encode()).hexdigest()[:16]


def weights(module):
    return digest(*module.state_dict().values())


def report(path="result.json", **found):
    Path(path).write_text(json.dumps(found))
