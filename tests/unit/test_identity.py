"""Which run a restarted job belongs to, where a test cluster cannot show it."""

import pytest

from host_agent.core import records
from host_agent.core.job import Job, Site
from host_agent.ledger import jsonl
from host_agent.ledger.identity import Finder
from host_agent.rehearsal.scheduler import Rehearsal


@pytest.mark.parametrize(("number", "same"), [((1 << 26) + 5, True), (5, False)])
def test_only_a_federations_job_is_the_same_on_another_cluster(tmp_path, number, same):
    runs = []
    for restarts, cluster in enumerate(("east", "west")):
        job = Job(str(number), (str(number),), 0, "/", 100 * restarts, restarts=restarts)
        found = Finder(job, Site(), Rehearsal(), None, {"SLURM_CLUSTER_NAME": cluster}).begin(tmp_path)
        start = records.Start("2026-01-01T00:00:00.000Z", found.run.id, restarts + 1, job.target, "", restarts, {}, "")
        found.file.write_text(jsonl.encode(start))
        runs.append(found.run.id)
    assert (runs[0] == runs[1]) == same
