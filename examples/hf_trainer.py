"""Fine-tunes distilgpt2 on sums with the Hugging Face Trainer. It knows nothing of requeue-bridge."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)  # small enough for a laptop
model.transformer.wte.requires_grad_(False)
texts = [f"{a} plus {b} is {a + b}" for a in range(10) for b in range(10)]
data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]

arguments = TrainingArguments("output", max_steps=int(sys.argv[1]), per_device_train_batch_size=2, disable_tqdm=True)
result = Trainer(model, arguments, train_dataset=data).train()
weights = sum(parameter.double().sum().item() for parameter in model.parameters())
print(f"finished at step {result.global_step}: loss {result.training_loss}, weights {weights}")
