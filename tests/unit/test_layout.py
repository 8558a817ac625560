"""The architecture, as docs/contributing.md gives it: what each folder may import, the patches, and the diagram."""

import ast
import copy
import re
import sys

import pytest

from bridge_client import _patches
from bridge_client.lightning import internals
from host_agent.core import machine
from tests.rig import diagram
from tests.rig.tools import CHECKOUT
from tests.simulation.world import World

PAGE = (CHECKOUT / "docs/contributing.md").read_text()
# From the page's table: each place, and the places that it may import besides its own.
RULES = {
    place: re.findall(r"`([\w.*]+)`", allowed)
    for place, allowed in re.findall(r"^\| `((?:host_agent|bridge_client)[\w.]*)` \|.*\| (.*) \|$", PAGE, re.M)
}
PURE = {"__future__", "collections", "dataclasses", "datetime", "enum", "functools", "math", "re", "typing"}
MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("host_agent", "bridge_client")
    for path in (CHECKOUT / package).rglob("*.py")
}


def imports(module):
    """Of any depth, but not those that only the type checker makes."""
    nodes = [ast.parse(MODULES[module].read_text())]
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in whole)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)


def place_of(module):
    # That package's own file only passes the callback on.
    module = f"{module}.callback" if module == "bridge_client.lightning" else module
    return max((place for place in RULES if f"{module}.".startswith(f"{place}.")), key=len)


@pytest.mark.parametrize("place", RULES)
def test_each_place_imports_only_what_it_may(place):
    package, members = place.partition(".")[0], [module for module in MODULES if place_of(module) == place]
    assert members
    allowed = {place, *(name if name in MODULES else f"{package}.{name}" for name in RULES[place])}
    for module in members:
        ours = [name for name in imports(module) if name in MODULES]
        everything = {name for name in ours if f"{name.partition('.')[0]}.*" in RULES[place]}
        assert [name for name in ours if not {name, place_of(name)} & (allowed | everything)] == [], module


def test_the_core_imports_nothing_that_could_do_anything():
    modules = [module for module in MODULES if module.startswith("host_agent.core")]
    for module in [*modules, "host_agent.settings", "host_agent.errors"]:
        assert {name.partition(".")[0] for name in imports(module) if name not in MODULES} <= PURE, module
    assert set(imports("bridge_client.claims")) <= {"__future__", "collections.abc", "enum", "hashlib"}


def test_a_step_leaves_its_state_as_it_was_and_gives_the_same_again(monkeypatch):
    real, steps = machine.step, []

    def twice(state, event, now):
        before = copy.deepcopy(state)
        steps.append(result := real(state, event, now))
        assert state == before
        assert real(state, event, now) == result
        return result

    monkeypatch.setattr(machine, "step", twice)
    for seed in range(60):
        World(seed).play()
    assert len(steps) > 1000


def test_every_patch_in_the_list_is_used_and_no_other_can_be():
    source = "".join(path.read_text() for module, path in MODULES.items() if module.startswith("bridge_client"))
    used = set(re.findall(r'(?:\.wrap|_patches\.(?:entry|attribute|method))\(\s*"([^"]+)"', source))
    assert used == _patches.PATCHES.keys() >= internals._SEAMS.keys()
    with pytest.raises(KeyError, match="add it, with its reason"), _patches.attribute("new", sys, "argv", []):
        pass


def test_the_diagram_is_that_of_the_code():
    assert diagram.redrawn(PAGE) == PAGE, "run `make diagram`"
