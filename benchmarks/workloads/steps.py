"""Microseconds for a step with and without the callback.

A machine's speed drifts by more than the callback costs, so two fits take turns, a few steps at a time.
"""

import json
import os
import sys
import threading
import time

import lightning as L
import torch
from tiny import QUIET, Tiny

RANKS, CALLBACK = int(sys.argv[1]), sys.argv[2]
TURNS, STEPS, WARM_UP = 3000, 10, 2


class Timed(Tiny):
    def __init__(self):
        super().__init__()
        self.turn, self.microseconds = threading.Semaphore(0), []

    def on_train_batch_start(self, batch, batch_idx):
        place = batch_idx % (WARM_UP + STEPS)
        if place == WARM_UP:
            self.began = time.perf_counter()
        elif place == 0 and batch_idx:
            self.microseconds.append((time.perf_counter() - self.began) / STEPS * 1e6)
            self.pass_turn()


class Stock(Timed):
    def pass_turn(self):
        ours.turn.release()
        self.turn.acquire()


class Ours(Timed):
    def pass_turn(self):
        if len(self.microseconds) == 1:
            beside.start()
        else:
            stock.turn.release()
        self.turn.acquire()

    def on_train_start(self):
        self.started = time.perf_counter()

    def on_train_end(self):
        # The client's thread slows both fits alike, so its cost is counted apart.
        threads = [thread.ident for thread in threading.enumerate() if thread.name == "requeue-bridge"]
        if len(threads) != (CALLBACK == "on"):
            raise RuntimeError(f"the callback should be {CALLBACK}")
        busy = sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)
        self.thread_share = busy / (time.perf_counter() - self.started)
        stock.turn.release()
        beside.join()


def fit(model, callback):
    os.environ["REQUEUE_BRIDGE_CALLBACK"] = callback
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", devices=RANKS, **QUIET)
    trainer.fit(model, torch.utils.data.DataLoader(range((TURNS * (WARM_UP + STEPS) + 1) * RANKS)))


ours, stock = Ours(), Stock()
beside = threading.Thread(target=fit, args=[stock, "off"], daemon=True)
fit(ours, CALLBACK)
if os.environ.get("LOCAL_RANK", "0") == "0":
    print(json.dumps([ours.microseconds, stock.microseconds, ours.thread_share]))
