"""A Hugging Face script with the explicit callback. It stops in its first attempt."""

import os

from trainers import At, tiny, weights

from bridge_client.huggingface import RequeueCallback

callback = RequeueCallback()
trainer = tiny("output", callback, counter := At(2 * (os.environ["REQUEUE_BRIDGE_ATTEMPT"] == "1")))
trainer.train(resume_from_checkpoint=callback.resume_checkpoint())
print(f"result {weights(trainer.model)},{counter.count()}")

del os.environ["REQUEUE_BRIDGE_SOCKET"]
(trainer := tiny("undisturbed")).train()
print(f"result {weights(trainer.model)},4")
