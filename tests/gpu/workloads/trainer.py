"""A Hugging Face script that knows nothing of requeue-bridge. Its options are in plan.py."""

import plan
import torch
from plan import ON_GPU, options
from transformers import Trainer, TrainerCallback, TrainingArguments


class FollowThePlan(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        plan.in_step(state.global_step + 1, model)

    def on_step_end(self, args, state, control, **_):
        scale = trainer.accelerator.scaler.get_scale() if options.fp16 else None
        if plan.after_step(state.global_step, model, scale=scale):
            control.should_training_stop = True


if options.model == "gpt2":
    from transformers import GPT2Config, GPT2LMHeadModel

    # Its three kinds of dropout are on by default.
    sizes = {"vocab_size": plan.WORDS, "n_positions": plan.LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
else:
    model = plan.Net()
arguments = TrainingArguments(
    "output",
    max_steps=plan.MOST_STEPS,
    per_device_train_batch_size=plan.BATCH,
    learning_rate=1e-3,
    use_cpu=not ON_GPU,
    fp16=options.fp16 and ON_GPU,
    full_determinism=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=plan.samples(), callbacks=[FollowThePlan()])
if options.fp16 and not ON_GPU:
    # accelerate makes none for a CPU, but uses one that is there.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
trainer.train()
