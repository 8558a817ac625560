"""What a script may pass to `Resumable`. This also runs with no agent, so it imports no library."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from bridge_client._protocol.errors import BridgeError
from bridge_client._state.generators import is_generator


def by_name(parts: Mapping[str, object]) -> dict[str, Any]:
    """With the members of lists and dictionaries one by one. Raises for a part that cannot be saved."""
    found: dict[str, Any] = {}
    for name, part in parts.items():
        if _is_a_part(part):
            found[name] = part
        elif members := _members(part):
            found.update(by_name({f"{name}.{key}": one for key, one in members.items()}))
        elif part is not None:
            remedy = (
                "give it to run.enumerate() instead"
                if is_a(part, "torch", "DataLoader")
                else "give it both methods, or keep it in run.state"
            )
            raise TypeError(
                f"Resumable cannot save {name}: a {type(part).__name__} has no state_dict() and load_state_dict(), "
                f"and is no random generator; {remedy}"
            )
    return found


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise BridgeError("Resumable needs PyTorch, which this Python lacks; any other loop can use Bridge")


def is_a(value: object, package: str, name: str) -> bool:
    """`package` is how the name of the class's module begins."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in value.__class__.__mro__)


def is_an_accelerator(value: object) -> bool:
    return is_a(value, "accelerate", "Accelerator")


def is_a_fabric(value: object) -> bool:
    return is_a(value, "lightning", "Fabric")


def _is_a_part(value: object) -> bool:
    has_both = all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
    return has_both or is_generator(value) or is_an_accelerator(value) or is_a_fabric(value)


def _members(value: object) -> Mapping[Any, Any]:
    """Nothing where it is data, such as a configuration."""
    members = value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, (list, tuple)) else {}
    return members if any(_is_a_part(one) or _members(one) for one in members.values()) else {}
