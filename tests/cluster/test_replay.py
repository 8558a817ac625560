"""Whether a resume can afford a replay follows from the job's real time limit."""

from tests.lightning.fits import how_it_resumed


def test_a_replay_may_take_a_tenth_of_the_time_limit(cluster):
    script = f'srun {cluster.container("apptainer", "plain")} python3 "$WORKLOADS/unreachable_count.py"'
    quick, slow = (cluster.start(f"{script} {seconds}", "--time=3", agent="--min-margin 5s") for seconds in (0, 19))
    for job in (quick, slow):
        assert job.ending() == ("COMPLETED", 0, 1), job.log
    assert "are loaded and dropped" in quick.log and how_it_resumed(quick.log) == "exactly"
    assert "over a tenth of this attempt" in how_it_resumed(slow.log)
