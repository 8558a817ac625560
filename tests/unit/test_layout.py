"""The architecture, as docs/contributing.md gives it: what each folder may import, the patches, and the diagram."""

import ast
import copy
import re
import sys

import pytest

from bridge_client import _patches
from bridge_client.lightning import internals
from host_agent.core import machine
from host_agent.core import state as core_state
from tests.rig import diagram
from tests.rig.agent import run
from tests.rig.tools import CHECKOUT
from tests.simulation.world import World

PAGE = (CHECKOUT / "docs/contributing.md").read_text()
# From the page's tables. The client's folders, from the top down; those in one row must not import each other.
LAYERS = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| \d+ \| (.*?) \|", PAGE, re.M)]
# Each place of the agent, and the places that it may import besides its own.
RULES = {
    place: re.findall(r"`([\w.*]+)`", allowed)
    for place, allowed in re.findall(r"^\| `(host_agent[\w.]*)` \|.*\| (.*) \|$", PAGE, re.M)
}
PURE = {"__future__", "collections", "dataclasses", "datetime", "enum", "functools", "math", "operator", "re", "typing"}
MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("host_agent", "bridge_client")
    for path in (CHECKOUT / package).rglob("*.py")
}


def imports(module):
    """Of any depth, also those that only the type checker makes, and those of ours that a string names."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in whole)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("__import__", "import_module")):
            yield from (name for name in re.findall(r"[\w.]+", ast.unparse(node.args[0])) if name in MODULES)


def ours(module):
    return [name for name in imports(module) if name in MODULES]


def place_of(module):
    return max((place for place in RULES if f"{module}.".startswith(f"{place}.")), key=len)


def folder_of(module):
    """The files at the client's top that have no row of their own are its public face."""
    name = module.partition(".")[2].partition(".")[0]
    is_listed = any(name in row for row in LAYERS)
    assert is_listed or MODULES[module].parent.name == "bridge_client", f"add {name} to the table"
    return name if is_listed else "bridge_client"


@pytest.mark.parametrize("place", RULES)
def test_each_place_of_the_agent_imports_only_what_it_may(place):
    members = [module for module in MODULES if module.startswith("host_agent") and place_of(module) == place]
    assert members
    allowed = {place, *(name if name in MODULES else f"host_agent.{name}" for name in RULES[place])}
    for module in members:
        for name in ours(module):
            if name.startswith("bridge_client"):
                assert folder_of(name) in ("_protocol", "v1"), (module, name)
            else:
                assert {name, place_of(name)} & allowed or "host_agent.*" in RULES[place], (module, name)


def test_the_clients_folders_import_only_downwards():
    depth = {folder: at for at, row in enumerate(LAYERS) for folder in row}
    client = [module for module in MODULES if module.startswith("bridge_client")]
    assert {*map(folder_of, client)} == depth.keys()
    for module in client:
        for name in ours(module):
            assert name.startswith("bridge_client"), (module, name)
            upper, lower = folder_of(module), folder_of(name)
            assert upper == lower or depth[upper] < depth[lower], (module, name)


def test_the_start_up_code_names_nothing_of_the_client():
    """The bundle runs a copy of it in every Python of the job."""
    assert "bridge_client" not in MODULES["bridge_client._startup.start"].read_text()


def test_the_agent_loads_only_the_protocol_of_the_client():
    agent = [module for module in MODULES if module.startswith("host_agent")]
    code = f"import sys, {', '.join(agent)}; print(*sys.modules)"
    loaded = {name for name in run(sys.executable, "-c", code, check=True).stdout.split() if name in MODULES}
    assert {name.split(".")[1] for name in loaded if name.startswith("bridge_client.")} == {"_protocol", "v1"}


def test_no_place_of_the_agent_may_import_one_below_it_in_the_table():
    """So there is no cycle between them."""
    above = []
    for place, allowed in list(RULES.items())[:-1]:
        assert {place_of(name if name in MODULES else f"host_agent.{name}") for name in allowed} <= {*above}, place
        above.append(place)


def test_the_core_imports_nothing_that_could_do_anything():
    modules = [module for module in MODULES if module.startswith("host_agent.core")]
    for module in [*modules, "host_agent.settings", "host_agent.errors", "bridge_client._protocol.match"]:
        assert {name.partition(".")[0] for name in imports(module) if name not in MODULES} <= PURE, module
    for module in ("bridge_client._protocol.fingerprints", "bridge_client._protocol.work"):
        assert set(imports(module)) <= {"__future__", "collections.abc", "enum", "hashlib", "re"}


def test_each_change_of_the_state_names_a_field():
    """mypy cannot see that, and a rare branch would fail only in a job."""
    trees = (ast.parse(path.read_text()) for module, path in MODULES.items() if module.startswith("host_agent.core"))
    for call in (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if found := re.fullmatch(r"turn\.change_?(\w*)", ast.unparse(call.func)):
            part = getattr(core_state, found[1].title() or "State")
            assert {word.arg for word in call.keywords} <= {*part._fields}, ast.unparse(call)


def test_protobuf_stops_at_the_server():
    users = {module for module in MODULES if any(name.startswith("bridge_client.v1") for name in ours(module))}
    assert {module for module in users if module.startswith("host_agent")} == {
        "host_agent.runtime.protocol",
        "host_agent.runtime.server",
    }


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


@pytest.mark.parametrize(
    ("words", "home"),
    [
        ("raise Interrupted", "_session.session"),
        ("_catalog.draft(", "_session.session"),
        ("_catalog.prune(", "_session.session"),
        ("_agent.record(", "_session.session"),
        ("_agent.request(", "_session.session"),
        (', exactly"', "_session.resume"),
    ],
)
def test_each_step_of_the_flow_stands_once(words, home):
    client = {module: path.read_text() for module, path in MODULES.items() if module.startswith("bridge_client.")}
    code = {module: re.sub(r'""".*?"""', "", text, flags=re.S) for module, text in client.items()}
    assert {module: text.count(words) for module, text in code.items() if words in text} == {f"bridge_client.{home}": 1}


def test_no_adapter_reaches_past_its_session():
    for module in MODULES:
        if module.startswith("bridge_client") and folder_of(module) in LAYERS[1]:
            assert "bridge_client._session.connection" not in ours(module), module
            assert not re.search(r"\._(agent|catalog)\b", MODULES[module].read_text()), module
