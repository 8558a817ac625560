"""An image may have an older client installed, which borrows the host's grpcio and protobuf where it lacks them."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

# Each lies in the kit under its full dotted name. grpcio imports typing_extensions.
_MODULES = ("grpc", "google.protobuf", "google._upb", "typing_extensions")


def links(data_home: Path) -> dict[str, Path]:
    """One for each package, so that nothing else of the host's Python shows; and those that an older `lend` fetched."""
    found, version = {}, f"{sys.version_info.major}.{sys.version_info.minor}"
    for name in _MODULES:
        if (spec := importlib.util.find_spec(name)) is not None:
            found[f"lent/{version}/{name}"] = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    for copy in sorted(data_home.glob("lent/3.*")):
        for name in _MODULES:
            for path in (copy / name.replace(".", "/"), copy / f"{name}.py"):
                if path.exists():
                    found[f"lent/{copy.name}/{name}"] = path
    return found
