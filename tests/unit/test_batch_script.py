"""What the agent reads in a batch script."""

import signal
from types import SimpleNamespace

import pytest

from host_agent.runtime import batch_script
from host_agent.settings import Settings

GOES_ON, PIPE, TRAP = "goes on after", "a pipe hides", "will never run"
SCRIPTS = {
    "srun python a.py": None,
    "module load x\npython prepare.py\nsrun python a.py # the end\n\n": None,
    "srun a\ncp x y": GOES_ON,
    "time /usr/bin/srun \\\n -n2 a; echo done": GOES_ON,
    "for x in 1 2; do\n  A='b c' python3 a.py\ndone": GOES_ON,
    "srun a &\nwait": GOES_ON,
    "set -e\nset +e\ntorchrun a\nls": GOES_ON,
    "# set -e\nsrun a\nls": GOES_ON,
    "set -euxo pipefail\nsrun a | tee log\nls": None,
    "set -o errexit -o pipefail\nsrun a |& tee log\nls": None,
    "srun a || exit\nls": None,
    "srun a &&\n ls": None,
    "srun a\nstatus=$?\nls\nexit $status": None,
    "srun a\nexit": None,
    "if srun a; then ls; fi": None,
    "if true; then\n srun a\nelse\n srun b\nfi": None,
    "exec srun a\nls": None,
    "srun bash -c 'a | b\nc'": None,
    'echo "srun a; ls"\nls': None,
    "cat > x <<'EOF'\nsrun a\nls\nEOF\nls": None,
    "x=$((1<<2))\nsrun a\nls": GOES_ON,
    "cat <<-EOF\n\tsrun a\n\tEOF\ncat <<EOF\nls\nEOF\nsrun a\nls": GOES_ON,
    "srun python - <<EOF\nprint(1)\nEOF\n": None,
    "set -e\nsrun a 2>&1 | tee log": PIPE,
    "set -e\nsrun a 2>&1 |\n  tee log": PIPE,
    'srun a | tee log\nexit "${PIPESTATUS[0]}"': None,
    "trap 'scontrol requeue $SLURM_JOB_ID' SIGUSR1\nsrun a": TRAP,
    "trap handler 10 TERM\nsrun a": TRAP,
    "trap '' USR1\ntrap 'rm -rf $x' EXIT TERM\ntrap\nsrun a": None,
    "timeout -s TERM 23h srun a": "`timeout` makes srun",
    "PYTHONPATH=src python a.py": "hides the client",
    'PYTHONPATH="src:$PYTHONPATH" python a.py': None,
    "PYTHONPATH=src srun python a.py": None,
    "set -e\nsrun a &\nsrun b &\nwait": "`wait` alone",
    "set -e\nsrun a &\nwait $!": None,
    "export PYTHONPATH=/src\npython $PYTHONPATH/a.py": "replaces PYTHONPATH and reads it",
    "export PYTHONPATH=/src\necho $PYTHONPATH\npython a.py": None,
    "export PYTHONPATH=/src\nsrun python $PYTHONPATH/a.py": None,
    "echo 'unclosed \"\\": None,
}


@pytest.mark.parametrize("text", SCRIPTS)
def test_what_will_go_wrong_is_named_and_nothing_else(text):
    warnings = batch_script.examine(text, (), Settings()).warnings
    assert [SCRIPTS[text] in warning for warning in warnings] == [True] * bool(SCRIPTS[text])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--checkpoints out/*.pt -- srun a", "put it in quotes"),
        ("--checkpoints=out/last.pt -- srun a ${REQUEUE_BRIDGE_CHECKPOINT:+--resume}", "before the agent has set it"),
        ("--checkpoints 'out/*.pt' -- bash -c 'srun a $REQUEUE_BRIDGE_CHECKPOINT'", None),
        ('--checkpoints "$REQUEUE_BRIDGE_CHECKPOINTS" -- srun a', None),
    ],
)
def test_what_the_shell_would_expand_before_the_agent_is_named(words, expected):
    scheduler = SimpleNamespace(batch_script=lambda: f"#!/bin/bash\nexec bridge-agent run {words}\n")
    warnings = batch_script.read(["true"], scheduler, Settings()).warnings
    assert [expected in warning for warning in warnings] == [True] * bool(expected)


def test_the_options_of_the_shell_and_of_the_agent_count():
    assert not batch_script.examine("srun a | b\nls", ["-eo", "pipefail"], Settings()).warnings
    assert not batch_script.examine("trap save USR2", (), Settings(notify_signal=signal.SIGUSR2)).warnings
