"""The agent's own clock, against Slurm's real time limits. No job here has a --signal."""

import re
from datetime import datetime

from host_agent import ledger
from tests.cluster.jobs import COUNT, continued_from_its_save, follow_up_of, nothing_is_left, wrappers
from tests.rig.wait import until


def running(job):
    job.wait_for("counting")
    return job


def end_of(job):
    return datetime.fromisoformat(running(job).record()["EndTime"]).timestamp()


def last_step(job):
    return float(re.findall(r"last step at ([\d.]+)", job.log)[-1])


def test_a_stop_falls_due_before_the_limit(any_cluster):
    def start(options, agent=""):
        return any_cluster.start(f"srun {COUNT} {options}", "--time=1", agent=agent)

    unmeasured, floor = start(""), start("", "--min-margin 40s")
    measured = start("--periodic --save-seconds 1")
    deaf, hopeless = start("--deaf --periodic"), start("--deaf")
    followed = start("", "--via follow-up")
    no_client = any_cluster.start(
        'srun bash "$EXAMPLES/solver.sh" 100000',
        "--time=1",
        agent="--notify-signal USR2 --requeue-on-exit 42 --max-requeues 1",
    )
    ends = {job: end_of(job) for job in (unmeasured, floor, measured)}
    for job in (unmeasured, floor, measured):
        assert (job.ending(), job.outcomes()) == (("COMPLETED", 0, 1), ["requeued", "finished"]), job.log
        assert continued_from_its_save(job)
        assert job.ledger("stop")[0]["reason"] == "the time limit is near"
    assert ends[unmeasured] - last_step(unmeasured) <= 60 / 4
    assert 30 <= ends[floor] - last_step(floor) <= 40
    assert ends[measured] - last_step(measured) <= 3 * 1 + 15

    assert deaf.ending() == ("COMPLETED", 0, 1), deaf.log
    assert "counted to 1\n" in deaf.log
    assert (hopeless.ending(), hopeless.outcomes()) == (("FAILED", 124, 0), ["unfinished"]), hopeless.log
    assert follow_up_of(followed).ending() == ("COMPLETED", 0, 0)

    [saved] = re.findall(r"saved at (\d+)", no_client.wait_for("solving from", 2))
    assert f"solving from {saved}\n" in no_client.log
    no_client.cancel()
    assert nothing_is_left(any_cluster)


def test_a_changed_limit_is_followed_and_the_controller_is_left_in_peace(cluster):
    counted = wrappers(cluster, **dict.fromkeys(("squeue", "scontrol"), 'date +%s >> "$CALLS"; real "$@"'))
    calls = cluster.folder() / "calls"
    raised = cluster.start(f"srun {COUNT}", "--time=1")
    lowered = cluster.submit(f"{counted}CALLS={calls} exec bridge-agent run -- srun {COUNT} --periodic", "--time=60")
    for job in (raised, lowered):
        cluster.run("scontrol", "update", f"JobId={running(job).id}", "TimeLimit=2", user="root")
    ends = {job: end_of(job) for job in (raised, lowered)}
    for job in (raised, lowered):
        assert job.ending() == ("COMPLETED", 0, 1), job.log
        assert 0 < ends[job] - last_step(job) <= 30
    began, stopped = (ledger.seconds(lowered.ledger(kind)[0]) for kind in ("training", "stop"))
    assert len([call for call in map(int, calls.read_text().split()) if began < call < stopped - 5]) == 1


def test_a_save_of_40_seconds_is_never_cut_off(cluster):
    timed = cluster.start(f"srun {COUNT} --periodic --save-seconds 40", "--time=3")
    # Nothing is measured, and the save begins 30 s before the limit.
    untimed = cluster.start(f"srun {COUNT} --save-seconds 30", "--time=2")
    end = end_of(timed)
    for job in (timed, untimed):
        assert job.ending() == ("COMPLETED", 0, 1), job.log
        assert continued_from_its_save(job), job.log
    assert 40 < end - last_step(timed) <= 3 * 40 + 15


def test_a_limit_too_short_for_progress_is_a_message_and_not_a_loop(cluster):
    floor = cluster.start(COUNT, "--time=1", agent="--min-margin 2m")
    slow = """python -c "from bridge_client._transport import calls
calls.request_requeue('', {'path': '$PWD', 'step': 1, 'save_seconds': 70})" """
    measured = cluster.start(slow, "--time=1")
    assert floor.ending() == ("FAILED", 124, 0)
    assert "leaves nothing of the time limit of 1m" in floor.log
    assert measured.ending() == ("FAILED", 124, 1)
    assert "too short to make progress: a save takes 1m10s" in measured.log


def test_a_job_with_no_client_is_told_so(cluster):
    job = cluster.start("sleep 3600", "--time=1")
    assert "no client has connected" in job.wait_for("Likely causes") and "stop due" not in job.log
    assert "no training loop has called" in cluster.run("bridge-agent", "save", job.id, check=False).stderr
    until(lambda: "unprotected" in cluster.run("bridge-agent", "status", job.id).stdout, 20, lambda: job.log)
