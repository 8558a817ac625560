"""The oldest Python has no PyTorch here, so nothing else has it read the Lightning adapter."""

from tests.rig import tools
from tests.rig.agent import run


def test_the_oldest_python_can_compile_every_file():
    python = tools.installed(tools.TOOLS / "python-3.9/bin/python")
    packages = ("bridge_client", "host_agent", "pyxis_hooks")
    files = [path for package in packages for path in (tools.CHECKOUT / package).rglob("*.py")]
    done = run(python, "-c", "import sys\nfor name in sys.argv[1:]: compile(open(name).read(), name, 'exec')", *files)
    assert files and done.returncode == 0, done.stderr
