"""Seeded programs write real files on a fake clock, and die anywhere. No torn save may count."""

import os
import random
import shutil
import tempfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from host_agent.core.records import OWN_STAGE, OwnSave, time_of
from host_agent.core.wholeness import Form, Habits
from host_agent.ledger import own_files
from host_agent.runtime import own_drafts, processes, writers
from host_agent.runtime.pattern import Pattern

SEEDS = 250
# So far ahead that no file looks renamed by its times.
START = 4e9


class Program:
    """`saves` yields the seconds that pass between its acts."""

    def __init__(self, draw, folder):
        self.draw, self.folder, self.now = draw, folder, START
        self.is_alive, self.holds, self.whole = True, set(), []
        self.names = draw.choice([[""], [""], ["0", "1", "2"], ["meta", "0", "1"], ["0", "1", "meta"]])
        self.name, self.renames = draw.choice(["last", "step-{}"]), draw.random() < 0.2
        self.how = draw.choice(["held", "held", "reopened", "in place"])
        self.growth, self.prunes = draw.choice([0, 0, 7]), draw.choice([None, "before", "after"])
        self.epoch, self.pause = draw.choice([6, 15, 40]), draw.choice([0.5, 3] + [20] * (self.how != "reopened"))
        self.locks = len(self.names) > 1 and draw.random() < 0.2
        self.suffix = ".new" * (len(self.names) > 1 and not self.locks and draw.random() < 0.2)

    def state(self, path):
        """Of the files that it loads."""
        files = own_files.see(str(path)).files
        return own_files.version({name: files[name] for name in self.names if name in files})

    def put(self, path, content, at):
        with open(path, "r+b" if path.exists() else "wb") as file:
            file.seek(at)
            file.write(content)
        os.utime(path, (self.now, self.now))

    def write(self, path, step):
        size = 40 if path.stem == "meta" else 4000 + self.growth * step
        content, cut = self.draw.randbytes(size), self.draw.choice([size // 2, size - 1])
        if self.how != "in place" and path.exists():
            os.truncate(path, 0)
        self.put(path, content[:cut], 0)
        self.holds = set() if self.how == "reopened" else {path.stat().st_ino}
        yield self.pause
        self.put(path, content[cut:], cut)
        self.holds = set()

    def saves(self):
        for step in range(1, 7):
            yield self.epoch
            final, before = (self.folder / self.name.format(one) for one in (step, step - 1))
            root = self.folder / "tmp" if self.renames else final
            if self.prunes == "before":
                remove(before)
            if self.locks:
                root.mkdir(exist_ok=True)
                self.put(root / "lock", b"", 0)
            for name in self.names:
                (root / name).parent.mkdir(exist_ok=True)
                yield from self.write(root / (name + self.suffix), step)
                (root / (name + self.suffix)).rename(root / name)
                if name != self.names[-1]:
                    yield self.draw.choice([0.01, 2])
            self.whole.append(self.state(root))
            if self.locks:
                yield 0.5
                (root / "lock").unlink()
            if self.renames:
                remove(final)
                root.rename(final)
            if self.prunes == "after" and before != final:
                remove(before)
        yield self.epoch


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def play(seed, folder, monkeypatch):
    draw = random.Random(seed)
    program, counted, states = Program(draw, folder), [], {}
    monkeypatch.setattr(own_drafts, "time", SimpleNamespace(time=lambda: program.now))
    monkeypatch.setattr(writers, "here", lambda inodes, _: {1} if program.holds & {*inodes} else set())
    monkeypatch.setattr(processes, "is_alive", lambda _: program.is_alive)
    drafts = own_drafts.Drafts(Habits(), 0, lambda path: path.endswith("/tmp"), None)
    look_at = START

    def look(is_alive=True):
        sights = [one for path in folder.iterdir() if (one := own_files.see(str(path)))]
        states.update({own_files.version(one.files): program.state(one.path) for one in sights})
        counted.extend(drafts.look(sights, is_alive))

    def wait(seconds):
        nonlocal look_at
        until = program.now + seconds
        while look_at < until:
            program.now = look_at
            look()
            look_at += max(0.4, (program.now - drafts.changed_at) / 3) if not program.holds else 0.45
        program.now = until

    acts = draw.randint(1, 8 * len(program.names) * 2)
    for _, seconds in zip(range(acts), program.saves()):
        wait(seconds)
    was_seen = bool(program.holds) and any(one.is_open for one in drafts.all)
    # It dies, or hangs. Nothing tells a first save from a part of one that nobody is seen to write.
    program.is_alive = draw.random() < 0.3
    program.holds = program.holds if program.is_alive else set()
    is_blind = not was_seen and (not program.whole or program.how == "in place" or program.growth)
    wait(0.2 if is_blind else draw.choice([0.2, 60]))
    program.is_alive, program.holds = False, set()
    look(is_alive=False)
    return program, [states[one.fingerprint] for one in counted]


def test_no_torn_save_counts_and_at_most_the_last_whole_one_is_passed_over(monkeypatch):
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as folder:
            program, counted = play(seed, Path(folder), monkeypatch)
        assert {*counted} <= {*program.whole}, (seed, vars(program))
        # Where a small file comes first, only a long rest shows where one save ends and the next begins.
        is_unclear = program.names[0] == "meta" and program.epoch < 10
        assert is_unclear or len(program.whole) < 2 or {*program.whole[-2:]} & {*counted}, (seed, vars(program))


def form(path):
    files = own_files.see(str(path)).files
    return own_files.form(str(path), files, files)


def test_an_archive_that_is_cut_anywhere_has_no_end_even_with_another_inside(tmp_path):
    with zipfile.ZipFile(inner := tmp_path / "inner", "w") as file:
        file.writestr("a", "weights")
    with zipfile.ZipFile(outer := tmp_path / "outer", "w") as file:
        file.write(inner, "inner")
        file.writestr("b", "more")
    assert form(outer) is Form.ENDED
    for size in reversed(range(outer.stat().st_size)):
        os.truncate(outer, size)
        assert form(outer) is not Form.ENDED, size


@pytest.mark.parametrize(("changed_ago", "holds"), [(500, False), (300, True), (100, False)])
def test_a_large_file_with_the_same_ends_holds_its_save_only_if_the_program_was_not_running(
    tmp_path, changed_ago, holds
):
    now, path = time.time(), tmp_path / "grid"
    path.write_bytes(bytes(1 << 20))
    os.utime(path, (now - 550,) * 2)
    sight = own_files.see(str(path))
    marks = {"fingerprint": own_files.version(sight.files), "content": own_files.content(sight.path, sight.files)}
    save = OwnSave(time_of(now - 550), OWN_STAGE, sight.path, modified_ns=sight.modified_ns, **marks)
    start, end, restart = (SimpleNamespace(time=time_of(now - ago)) for ago in (600, 400, 200))
    attempts = [SimpleNamespace(start=start, end=end), SimpleNamespace(start=restart, end=None)]
    os.utime(path, (now - changed_ago,) * 2)
    assert bool(own_files.Copies(tmp_path, SimpleNamespace(id="run", attempts=attempts)).locate(save)) == holds


def test_shards_need_their_index(tmp_path):
    (tmp_path / "__0_0.distcp").write_text("PK\x03\x04")
    assert form(tmp_path) is Form.TORN
    (tmp_path / ".metadata").write_text("index")
    assert form(tmp_path) is Form.ENDED


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("out/*.pt", ["out/a.pt"]),
        ("./out/*", ["out/a.pt", "out/step [1]"]),
        ("out/step [1]/*.pt", ["out/step [1]/b.pt"]),
        ("**/[ab].pt", ["out/a.pt", "out/step [1]/b.pt"]),
        ("out/[^s]*", ["out/a.pt"]),
        ("none/*", []),
    ],
)
def test_patterns(tmp_path, monkeypatch, pattern, expected):
    (tmp_path / "job*/out/step [1]").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "job*")
    for name in ("out/a.pt", "out/.hidden.pt", "out/step [1]/b.pt"):
        Path(name).touch()
    assert sorted(map(os.path.relpath, Pattern(pattern).matches())) == expected


def test_a_folder_is_listed_again_only_after_a_change(tmp_path, monkeypatch):
    listed, scandir, clock = [], os.scandir, SimpleNamespace(now=0.0)
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    monkeypatch.setattr("host_agent.runtime.pattern.time", SimpleNamespace(monotonic=lambda: clock.now))
    pattern = Pattern(f"{tmp_path}/*.pt")
    for clock.now in range(100):
        assert not pattern.matches()
    # The second is for a change in the same second as the first.
    assert len(listed) == 2
    (tmp_path / "a.pt").touch()
    assert [*pattern.matches(at_once=True)] == [f"{tmp_path}/a.pt"]
