"""A bash script keeps its own PYTHONPATH, and its Python keeps the client."""

import pytest

from tests.rig.agent import run

SHOW = "import os, bridge_client; print(os.environ['PYTHONPATH'].split(':')[0])"


def printed(folder, script):
    (folder / "src").mkdir()
    (folder / "src/show.py").write_text(SHOW)
    (folder / "env.sh").write_text("export PYTHONPATH=src\ntest -d $PYTHONPATH\n")
    # Without its site folders, this Python can have the client from nowhere else.
    (folder / "job.sh").write_text("set -eu\n" + script.replace("$SHOW", "python3 -S src/show.py"))
    done = run("bridge-agent", "rehearse", "--stop-after=never", "--finish", "--", "bash", "job.sh", cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "script",
    [
        "export PYTHONPATH=src; $SHOW",
        "main() { export PYTHONPATH=src; $SHOW; }; main",
        "(export PYTHONPATH=src; $SHOW)",
        "source env.sh; $SHOW",
        "main() { export PYTHONPATH=other; . ./env.sh; $SHOW; }; main",
        "unset PYTHONPATH; export PYTHONPATH=src:${PYTHONPATH-}; $SHOW",
    ],
)
def test_the_client_outlasts_a_new_value(tmp_path, script):
    assert printed(tmp_path, script) == "src\n"


@pytest.mark.parametrize("use", ["ls $PYTHONPATH/", 'cd "${PYTHONPATH}"; ls', "x=$PYTHONPATH; ls $x"])
def test_a_script_that_reads_the_variable_finds_its_own_value(tmp_path, use):
    assert printed(tmp_path, f"export PYTHONPATH=src; {use}") == "show.py\n"
