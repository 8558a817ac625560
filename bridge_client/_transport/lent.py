"""Falls back on the host's grpcio and protobuf in an image that lacks them."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

from bridge_client import environment
from bridge_client.errors import BridgeError

# Each lies in the lent folder under its full dotted name. grpcio imports typing_extensions.
MODULES = ("grpc", "google.protobuf", "google._upb", "typing_extensions")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class _Finder:
    """Asked last, so the image's own packages win."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.found: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # The compiled half of protobuf must come from the same copy as the Python half.
        if name == "google._upb" and "google.protobuf" not in self.found:
            return None
        place = self._folder / name
        if name != "google" and not (name in MODULES and place.exists()):
            return None
        self.found.add(name)
        if place.is_file():
            return importlib.util.spec_from_loader(name, SourceFileLoader(name, str(place)))
        if (place / "__init__.py").exists():
            return importlib.util.spec_from_file_location(name, place / "__init__.py")
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = [str(place)]
        return namespace


@contextlib.contextmanager
def fallback() -> Iterator[None]:
    """Inside this block, and only there, the lent packages can be imported."""
    mounted = f"{environment.MOUNT}/lent"
    finder = _Finder(Path(mounted if os.path.isdir(mounted) else os.environ.get(environment.LENT, mounted), PYTHON))
    sys.meta_path.append(finder)
    try:
        yield
    except ImportError as error:
        raise BridgeError(
            f"Python {PYTHON} here has no usable grpcio and protobuf ({error}), and the host lent none that fits; "
            f"run this once on a login node, then submit again: bridge-agent lend {PYTHON}"
        ) from None
    finally:
        sys.meta_path.remove(finder)
        if "typing_extensions" in finder.found:
            sys.modules.pop("typing_extensions", None)
