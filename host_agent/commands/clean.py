"""`bridge-agent clean`: frees the disk that ended runs hold, after showing what would go."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from bridge_client._protocol import privacy
from bridge_client._protocol.text import printable
from host_agent.commands import disk
from host_agent.commands.lookup import Place
from host_agent.commands.runs import Life, Runs, RunView
from host_agent.commands.tables import format_bytes
from host_agent.errors import REFUSED, USAGE, AgentError
from host_agent.ledger import places
from host_agent.ownership import is_own


def free_the_disk(
    runs: Runs, wanted: Sequence[str], everything: bool, agrees: Callable[[], bool], show: Callable[[str], None]
) -> None:
    """Nothing is deleted but what was shown, and only once the user `agrees`."""
    if everything and not wanted:
        raise AgentError("--everything also deletes final models, so name each run or job that it is for", USAGE)
    named = [place for one in wanted for place in runs.own(one).places]
    plans: dict[Place, tuple[RunView, list[Path]]] = {}
    for place in dict.fromkeys(named or (one for one in runs.all() if is_own(places.run_folder(*one)))):
        try:
            view = _ended(runs, place)
        except AgentError as error:
            if wanted:
                raise
            show(printable(f"left alone: {error}"))
            continue
        if paths := list(dict.fromkeys((disk.folders if everything else disk.superseded)(place.state_dir, view.run))):
            plans[place] = view, paths
    sizes = {path: disk.size(path) for _, paths in plans.values() for path in paths}
    for view, paths in plans.values():
        held = f"; its held job {view.job.target} would be cancelled" if everything and view.job else ""
        show(printable(f"run {view.run.id} ({view.outcome[0]}{held}):"))
        show("\n".join(printable(f"  {format_bytes(sizes[path]):>9}  {path}") for path in paths))
    stays = "" if everything else "; each stage keeps its final model and its newest checkpoint, unless --everything"
    show((f"{format_bytes(sum(sizes.values()))} would be freed" if plans else "there is nothing to free") + stays)
    if plans and not agrees():
        return show("nothing was deleted; add --yes to delete these")
    runs.forget_the_queue()
    for place, (view, _) in plans.items():
        # The question may have stood for hours.
        if _ended(runs, place).run != view.run:
            raise AgentError(f"run {place.run_id} has gone on meanwhile; give the command again", REFUSED)
    if everything and runs.slurm:
        # A release would start it from zero.
        runs.slurm.cancel_pending(*(view.job.target for view, _ in plans.values() if view.job))
    for place, (_, paths) in plans.items():
        for path in paths:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        for folder in {path.parent for path in paths} if everything else ():
            if folder.name == place.run_id or folder.parent == place.state_dir / "jobs":
                privacy.remove_if_empty(folder)
    if plans:
        show(f"freed {format_bytes(sum(sizes.values()))}")


def _ended(runs: Runs, place: Place) -> RunView:
    (view := runs.view(place)).require_reach()
    view.require_the_original(view.run.attempts)
    if view.life not in (Life.HELD, Life.ENDED):
        raise AgentError(f"run {place.run_id} is alive; `bridge-agent stop {place.run_id}` would end it", REFUSED)
    return view
