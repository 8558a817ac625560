"""One seed's experiment: a script of several fits that is stopped, skips some of them, and is edited in between.

Each checkpoint's path says whose it is, so the model sees whether the real core ever gives a fit another's.

It leaves out what no fingerprint can tell, and members that differ only in a limit or a size when the script is edited
or skips an unfinished one.
"""

import random

from bridge_client._protocol import fingerprints
from bridge_client._protocol.fingerprints import JOB, SEED, TIME, digest, encoded
from host_agent.core import calls, machine, records
from host_agent.core import events as e
from host_agent.core.job import Job, Site
from host_agent.core.run import Attempt, Run
from host_agent.core.state import Setup, State
from host_agent.ledger import jsonl
from host_agent.settings import Settings
from tests.simulation.world import require

# What tells the members of the experiment apart: in the command, or within one process.
OF_THE_COMMAND = ("--task_name", "--train_file", "--seed", "--max_epochs", "--batch_size", "--output_dir", "$MEMBER")
FIRM = (*OF_THE_COMMAND, "drop_path", "version", "loop", "line")
# These may also change by themselves, so they never keep a fit that was cut off from resuming.
SOFT = ("parameter", "seed", "data", "folder")
EDITS = ("--drop_path", "strategy", "n_steps", "longer", "batch size")
_SIZES = ("--max_epochs", "--batch_size")
_MOST_ATTEMPTS = 60


def hidden(value):
    return fingerprints.HIDDEN + digest(value)


class Interrupted(Exception):
    pass


class Experiment:
    def __init__(self, seed, say=None):
        self.draw, self.say = random.Random(seed), say or (lambda _: None)
        draw = self.draw
        self.teller = draw.choice([*FIRM, *SOFT])
        self.members, self.stages = draw.randint(1, 4), draw.choice([1, 1, 2])
        # "begun" takes a member whose folder exists for finished. "some" leaves out finished ones at random.
        self.skips = draw.choice(["none", "finished", "finished", "some", *["begun"] * (self.teller in FIRM)])
        self.is_shuffled = self.teller in FIRM and draw.random() < 0.15
        self.noise = {one for one in ("time", "job", "name", "flag", "id") if draw.random() < 0.25}
        self.edits, self.epochs, self.batch_size = dict.fromkeys(EDITS[:3], 0), 3, 32
        self.run, self.now, self.job, self.restarts = Run("run"), 1.8e9, 100, 0
        self.begun, self.finished, self.saved = set(), set(), {}
        self.has_resumed = self.has_handed_back = False

    def play(self):
        self.say(f"{self.members} x {self.stages} told by {self.teller}, skipping {self.skips}, with {self.noise}")
        # Members that differ only in a limit or a size look like one that the user has extended or resized.
        is_in_turn = self.skips != "begun" and not self.is_shuffled
        edits_left = self.draw.randint(0, 2) * (is_in_turn or self.teller not in _SIZES)
        for _ in range(_MOST_ATTEMPTS):
            is_done = self._attempt()
            is_by_hand = edits_left and (is_done or self.draw.random() < 0.2)
            self._end(is_done, is_final=is_done or is_by_hand or self.draw.random() < 0.1, is_by_hand=is_by_hand)
            if is_by_hand:
                edits_left -= 1
                self._edit()
            elif is_done:
                break
        return self

    def _edit(self):
        edit = self.draw.choice([*EDITS, "nothing"])
        if edit == "nothing" or self.teller in _SIZES:
            return
        if edit == "longer":
            self.epochs += 2
        elif edit == "batch size":
            self.batch_size *= 2
        else:
            self.edits[edit] += 1
        self.say(f"** edited: {edit}")
        if self.draw.random() < 0.5:
            self.begun, self.finished = set(), set()

    # An attempt

    def _attempt(self):
        job = Job(str(self.job), (str(self.job),), 0, "/", self.now, restarts=self.restarts)
        self.state, self.lines = State(Setup(Settings(), job, Site(), 60.0), self.run, job), []
        self._feed(e.Begun({}, "simulated"))
        for _ in range(2):
            self._feed(e.Answer(self.state.awaited))
        self.order, self.steps_left = {}, self.draw.choice([0, 1, 2, 3, 4, 6, 9, 30])
        members = self.draw.sample(range(self.members), self.members) if self.is_shuffled else range(self.members)
        try:
            for member in members:
                if not self._is_skipped(member):
                    self.begun.add(member)
                    for stage in range(self.stages):
                        self._fit(member, stage)
                    self.finished.add(member)
                    self._work()
        except Interrupted:
            return False
        return True

    def _is_skipped(self, member):
        if self.skips == "some":
            return member in self.finished and self.draw.random() < 0.5
        return member in {"none": (), "finished": self.finished, "begun": self.begun}[self.skips]

    def _work(self):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise Interrupted

    def _fit(self, member, stage):
        who, claim = f"{member}-{stage}-{'.'.join(map(str, self.edits.values()))}", f"{member}-{stage}"
        status = self._feed(calls.Hello("", claim, claim, True, fit=self._fingerprint(member, stage)))
        name, found = status.match.stage, next(iter(status.checkpoints), None)
        self.say(f"  {who} is {name or 'main'}, from {found and found.path}: {' | '.join(status.match.remarks)}")
        require(found is None or found.path.startswith(f"/{who}/"), f"wrong fit: {who} got {found and found.path}")
        if self._must_be_found(who):
            require(found and found.path == self.saved[who][0], f"wasteful: {who} lost its checkpoint")
        step, last = found.step if found else 0, self._epochs(member)
        self.has_resumed |= bool(found and step < last)
        self.has_handed_back |= bool(found and step >= last)
        if step < last:
            self._feed(calls.Stats(name, claim, step))
            # Only with "begun" does the script skip what is under way.
            self.finished.discard(member)
        while step < last:
            self._work()
            step += 1
            if step == last or self.draw.random() < 0.7:
                path = f"/{who}/{self.now}"
                self._feed(calls.Saved(records.Checkpoint("", name, path, step, final=step == last)))
                self.saved[who] = path, step == last, self.batch_size, self.epochs
        self._feed(calls.Goodbye(name, claim))

    def _must_be_found(self, who):
        """A value that is new in each attempt, and that nothing explains, may cost a fit its checkpoint."""
        if who not in self.saved or "id" in self.noise:
            return False
        _, is_final, batch_size, epochs = self.saved[who]
        is_asked_anew = any(one.outcome is records.Outcome.FINISHED for one in self.run.attempts)
        return not is_final or ((batch_size, epochs) == (self.batch_size, self.epochs) and not is_asked_anew)

    def _epochs(self, member):
        return self.epochs + member * (self.teller == "--max_epochs")

    def _fingerprint(self, member, stage):
        """As the client makes it: a value also stands in the variables that carry it."""
        tells = {self.teller: hidden(member)}
        batch_size = str(self.batch_size + member * (self.teller == "--batch_size"))
        sizes = {"max_epochs": str(self._epochs(member)), "batch_size": batch_size}
        command = {"the program": "train", "--drop_path": f"0.{self.edits['--drop_path']}"}
        command.update({name: value for name, value in tells.items() if name.startswith("--")})
        command.update({f"--{name}": value for name, value in sizes.items()})
        marks = {"the model's class": f"Stage{stage}", "strategy": hidden(self.edits["strategy"])}
        marks.update(n_steps=str(self.edits["n_steps"] + 70), **{one: tells.get(one, "0") for one in FIRM[-4:-2]})
        variables = {f"args.{name[2:]}": value for name, value in command.items() if name.startswith("--")}
        variables.update({"$MEMBER": tells.get("$MEMBER", "0"), SEED: tells.get("seed", "0")})
        variables["train(member)"] = tells.get("parameter", "0")
        variables["train.output_dir"] = sizes["default_root_dir"] = tells.get("folder", "0")
        self._add_noise(command, marks, variables)
        loops = {"member": str(member)} if self.teller == "loop" else {}
        data = {"the training data": tells.get("data", "0")}
        key = digest(marks, data, loops, variables, command, tells.get("line"))
        self.order[key] = self.order.get(key, 0) + 1
        hints = {"lines": digest(tells.get("line"), stage), "sources": "", "order": str(self.order[key])}
        parts = {"command": command, "loops": loops, "variables": variables, "sizes": sizes}
        return records.Fit("", "", marks, data, hints, fingerprints.kind_of("", marks), 0, **parts)

    def _add_noise(self, command, marks, variables):
        if "time" in self.noise:
            command["--log"] = variables["args.log"] = encoded(hidden(self.now), {"log": TIME})
        if "job" in self.noise:
            marks["cache"] = encoded(hidden(self.job), {"cache": JOB})
        if "name" in self.noise:
            marks["run_name"] = hidden(self.draw.random())
        if "flag" in self.noise:
            variables[f"{fingerprints.FLAG}is_first"] = str(not self.run.attempts)
        if "id" in self.noise:
            variables["train.id"] = hidden(self.draw.random())

    def _end(self, is_done, is_final, is_by_hand):
        outcome = records.Outcome.FINISHED if is_done else records.Outcome.STOPPED if is_final else None
        ending = [records.End(records.time_of(self.now), outcome or records.Outcome.REQUEUED, 0, "", bool(is_final))]
        if is_final or self.draw.random() < 0.3:
            self.job, self.restarts = self.job + 1, 0
            # A follow-up job, or `bridge-agent resume`.
            ending += [] if is_by_hand else [records.Successor(records.time_of(self.now), str(self.job))]
        else:
            self.restarts += 1
        read = map(jsonl.decode, self.lines)
        replayed = self.run.after([Attempt(self.run.next_number), *read])
        require(replayed == self.state.run, "replay: the ledger does not add up to the agent's state")
        self.run = replayed.after(ending)
        self.say(f"** {ending[0].outcome.value}{', and submitted by hand' * bool(is_by_hand)}")

    def _feed(self, event):
        self.now += 1
        self.state, effects = machine.step(self.state, event, self.now)
        self.lines += [jsonl.encode(one) for one in effects if isinstance(one, records.Record)]
        return next((one for one in effects if isinstance(one, calls.Status)), None)


def broken_by(seed):
    try:
        Experiment(seed).play()
    except AssertionError as error:
        return str(error)
    return None
