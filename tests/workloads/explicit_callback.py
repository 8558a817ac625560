"""A Hugging Face script with the explicit callback. Its first attempt has the client in the folder `old`."""

# ruff: noqa: E402
import os
import sys

is_first = os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1"
sys.path[:0] = [os.path.abspath("old")] * is_first

from trainers import At, tiny, weights

from bridge_client.huggingface import RequeueCallback

callback = RequeueCallback()
trainer = tiny("output", callback, counter := At(2 * is_first))
trainer.train(resume_from_checkpoint=callback.resume_checkpoint())
print(f"result {weights(trainer.model)},{counter.count()}")

del os.environ["REQUEUE_BRIDGE_SOCKET"]
(trainer := tiny("undisturbed")).train()
print(f"result {weights(trainer.model)},4")
