"""The options and the help of the commands for a login node."""

from __future__ import annotations

import sys

import click

from bridge_client._protocol.text import printable
from host_agent import options
from host_agent.commands import control
from host_agent.commands import resume as resuming
from host_agent.commands.checkpoints import listing
from host_agent.commands.clean import free_the_disk
from host_agent.commands.history import of_run, of_runs
from host_agent.commands.runs import Runs
from host_agent.commands.status import show
from host_agent.delivery import bundle
from host_agent.ledger import jsonl

_json = click.option("--json", "as_json", is_flag=True, help="For scripts.")
_job = click.argument("job")


def _show(line: str) -> None:
    click.echo(printable(line))


@click.command()
@click.argument("job", required=False)
@_json
@options.state_dir
def status(job: str | None, as_json: bool, state_dir: str | None) -> None:
    """Show how a run is doing: its speed, its end, and what a crash would lose.

    JOB is a job id or a run id. With an array's id each task gets a line, and without any, each of your live runs.

    \b
    Example:
      bridge-agent status 4711
    """
    click.echo(show(Runs(state_dir), job, as_json))


@click.command()
@_job
@options.state_dir
def save(job: str, state_dir: str | None) -> None:
    """Have a run save now, and train on.

    JOB is the id of a job, a run or a whole array. This waits for each save, and ends its line with the path.

    \b
    Example:
      bridge-agent save 4711
    """
    control.save(Runs(state_dir), job, _show)


@click.command()
@_job
@options.state_dir
def stop(job: str, state_dir: str | None) -> None:
    """Have a run save, and hold its job in the queue.

    JOB is the id of a job, a run or a whole array. This waits until it has left its nodes. Jobs that depend on it go on
    waiting. `bridge-agent resume` takes it up again, and `scancel` ends it.

    \b
    Example:
      bridge-agent stop 4711
    """
    control.stop(Runs(state_dir), job, _show)


@click.command()
@_job
@click.option("--from", "start", metavar="STEP|PATH", help="Go back to this checkpoint, which `checkpoints` lists.")
@options.state_dir
def resume(job: str, start: str | None, state_dir: str | None) -> None:
    """Take up a stopped, failed or cancelled run, or an array's unfinished tasks.

    JOB is the id of the run, of any job that it has had, or of an array. A job that is held is released, and any other
    is submitted again as it was. For one run, the last word is its job's id.

    \b
    Examples:
      bridge-agent resume 4711
      bridge-agent resume 4711 --from 12000
    """
    resuming.resume(Runs(state_dir), job, start, _show)


@click.command()
@_job
@_json
@options.state_dir
def checkpoints(job: str, as_json: bool, state_dir: str | None) -> None:
    """List a run's checkpoints, and whether each is sound. That reads them all.

    JOB is a job id or a run id.

    \b
    Example:
      bridge-agent checkpoints 4711
    """
    place = Runs(state_dir).only(job)
    click.echo(listing(place.state_dir, jsonl.load(*place), as_json))


@click.command()
@click.argument("run_or_job", metavar="[RUN]", required=False)
@_json
@options.state_dir
def history(run_or_job: str | None, as_json: bool, state_dir: str | None) -> None:
    """List the runs; or show one run's attempts, where its time went, and its final model.

    A job id also names its run, and an array's id its tasks' runs.

    \b
    Example:
      bridge-agent history 4711
    """
    runs = Runs(state_dir)
    found, is_list = (runs.all(), True) if run_or_job is None else runs.matching(run_or_job)
    click.echo(of_runs(found, as_json) if is_list else of_run(*found[0], as_json))


@click.command()
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--everything", is_flag=True, help="Also delete the named runs' final models and records.")
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@options.state_dir
def clean(jobs: tuple[str, ...], everything: bool, yes: bool, state_dir: str | None) -> None:
    """Free the disk that ended runs hold. It shows what it would delete, and asks.

    JOB is a job id or a run id; without one, the runs that `history` lists are meant. Each keeps its final model and
    its newest checkpoint. Checkpoints that your script wrote elsewhere by itself are never deleted.

    \b
    Examples:
      bridge-agent clean
      bridge-agent clean --everything 4711
    """

    def agrees() -> bool:
        return yes or (sys.stdin.isatty() and click.confirm("Delete these?"))

    free_the_disk(Runs(state_dir), jobs, everything, agrees, click.echo)


@click.command()
def hook() -> None:
    """Print the enroot hook, for a site to install for everyone.

    \b
    Example, as root:
      bridge-agent hook > /etc/enroot/hooks.d/90-requeue-bridge.sh
      chmod +x /etc/enroot/hooks.d/90-requeue-bridge.sh
    """
    click.echo((bundle.HOOKS / bundle.ENROOT_HOOK).read_text(), nl=False)


ALL = (status, save, stop, resume, checkpoints, history, clean, hook)
