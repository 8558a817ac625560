"""`python -m tests.simulation [--seeds N]` plays many runs; with `--show SEED` it tells one, event by event."""

import argparse
import collections
import multiprocessing
import re
import sys
import time

from tests.simulation import fits, own_saves, world

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--seeds", type=int, default=1_000_000)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--show", type=int, metavar="SEED")
parser.add_argument("--fits", action="store_true", help="play scripts of several fits, and not Slurm")
parser.add_argument("--own", action="store_true", help="play a program that saves by itself")

if __name__ == "__main__":
    options = parser.parse_args()
    model, kind = (own_saves, own_saves.OwnWorld) if options.own else (world, world.World)
    if options.show is not None:
        played = (fits.Experiment if options.fits else kind)(options.show, say=print)
        print(getattr(played, "plan", ""))
        played.play()
        sys.exit()
    began, broken = time.monotonic(), collections.defaultdict(list)
    seeds = range(options.first, options.first + options.seeds)
    with multiprocessing.Pool() as pool:
        for seed, promise in zip(seeds, pool.imap((fits if options.fits else model).broken_by, seeds, chunksize=500)):
            if promise:
                broken[re.sub(r"time=\S+ ", "", promise)].append(seed)
    for promise, found in sorted(broken.items()):
        print(f"{promise}: {len(found)} seeds, such as {', '.join(map(str, found[:3]))}")
    print(f"{len(seeds):,} seeds in {time.monotonic() - began:.0f} s; {sum(map(len, broken.values()))} broke a promise")
    sys.exit(bool(broken))
