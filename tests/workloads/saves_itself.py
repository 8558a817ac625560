"""A program with resume code of its own: `saves_itself.py WAY EPOCHS [CHECKPOINT]`. It refuses a torn checkpoint.

MISHAP is what befalls the first launch in its save after epoch AT: crash, hang, or an exception.
"""

import os
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

way, epochs, resume = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
EPOCH, PAUSE, AT = (float(os.environ.get(name, usual)) for name, usual in (("EPOCH", 1.5), ("PAUSE", 0.6), ("AT", 4)))
IS_FIRST = os.environ["REQUEUE_BRIDGE_ATTEMPT"] == os.environ["REQUEUE_BRIDGE_LAUNCH"] == "1"
MISHAP = os.environ.get("MISHAP") if IS_FIRST else None
SIZE, SHARDS = 200_000, 3
out = Path(os.environ.get("OUT", "out"))


def payload(epoch):
    return b"%08d" % epoch * (SIZE // 8)


def note(text):
    with open(out.with_name(f"{out.name}.events"), "a") as events:
        print(text, file=events)


def halfway(epoch):
    time.sleep(PAUSE)
    if MISHAP and epoch == AT:
        note(MISHAP)
        if MISHAP == "exception":
            raise RuntimeError("the disk has gone")
        os.kill(os.getpid(), signal.SIGKILL) if MISHAP == "crash" else time.sleep(3600)


def write(path, epoch, mode="wb"):
    with open(path, mode, buffering=0) as file:
        file.write(payload(epoch)[: SIZE // 2])
        halfway(epoch)
        file.write(payload(epoch)[SIZE // 2 :])


def overwritten(epoch):
    write(out / "last.bin", epoch)


def in_place(epoch):
    """It has its full size all along."""
    write(out / "last.bin", epoch, "r+b" if (out / "last.bin").exists() else "wb")


def reopened(epoch):
    (out / "last.bin").write_bytes(payload(epoch)[:-8])
    halfway(epoch)
    with open(out / "last.bin", "ab") as file:
        file.write(payload(epoch)[-8:])


def numbered(epoch):
    write(out / f"epoch-{epoch}.bin", epoch)
    (out / f"epoch-{epoch - 2}.bin").unlink(missing_ok=True)


def pruned_first(epoch):
    for old in out.glob("epoch-*"):
        old.unlink()
    write(out / f"epoch-{epoch}.bin", epoch)


def linked(epoch):
    """As timm does it, and with a symbolic link to the first."""
    write(out / "tmp.bin", epoch)
    (out / "tmp.bin").replace(out / "last.bin")
    (out / f"epoch-{epoch}.bin").unlink(missing_ok=True)
    os.link(out / "last.bin", out / f"epoch-{epoch}.bin")
    (out / "best.bin").unlink(missing_ok=True)
    (out / "best.bin").symlink_to("epoch-1.bin")


def archive(epoch):
    """As `torch.save` does, it ends the archive well even after an exception."""
    with zipfile.ZipFile(out / "last.zip", "w") as file:
        for shard in range(SHARDS):
            file.writestr(str(shard), payload(epoch))
            halfway(epoch) if shard == 1 else None


def shards(folder, epoch):
    folder.mkdir(exist_ok=True)
    for shard in range(SHARDS):
        (folder / str(shard)).write_bytes(payload(epoch))
        halfway(epoch) if shard == 1 else None


def folders(epoch):
    shards(out / f"step-{epoch}", epoch)


def one_folder(epoch):
    shards(out / "last", epoch)


def renamed_folders(epoch):
    """As Orbax does it."""
    shards(out / f"{epoch}.checkpoint-tmp-0", epoch)
    shutil.rmtree(out / str(epoch), ignore_errors=True)
    (out / f"{epoch}.checkpoint-tmp-0").rename(out / str(epoch))


def load(path):
    if path.is_dir():
        parts = [(path / str(shard)).read_bytes() for shard in range(SHARDS)]
    elif way == "archive":
        parts = [zipfile.ZipFile(path).read(str(shard)) for shard in range(SHARDS)]
    else:
        parts = [path.read_bytes()]
    epoch = int(parts[0][:8])
    if any(part != payload(epoch) for part in parts):
        note(f"torn {path}")
        sys.exit(9)
    return epoch


out.mkdir(parents=True, exist_ok=True)
start = load(Path(resume[0])) if resume else 0
note(f"from {start}")
for epoch in range(start + 1, epochs + 1):
    time.sleep(EPOCH)
    note(f"saving {epoch}")
    globals()[way](epoch)
    note(f"saved {epoch}")
