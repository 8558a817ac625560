"""sentence-transformers: a tiny encoder, with in-batch negatives from the sampler that allows no duplicates."""

import transformers
import upsets
from datasets import Dataset
from results import digest, report, weights
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

PAIRS = 80
transformers.set_seed(0)
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "is", *map(str, range(PAIRS))]
config = transformers.BertConfig(
    vocab_size=len(words), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
transformers.BertModel(config).save_pretrained("encoder")
transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained("encoder")
model = SentenceTransformer("encoder", device="cpu")

# Eight anchors share each positive, so the sampler has to put many aside for a later batch.
pairs = {"anchor": [f"{at} is" for at in range(PAIRS)], "positive": [f"is {at % 10}" for at in range(PAIRS)]}
arguments = SentenceTransformerTrainingArguments(
    output_dir="out",
    num_train_epochs=3,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    batch_sampler="no_duplicates",
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
trainer = SentenceTransformerTrainer(
    model,
    arguments,
    train_dataset=Dataset.from_dict(pairs),
    loss=MultipleNegativesRankingLoss(model),
    callbacks=[upsets.for_transformers()],
)
trainer.train()
losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
report(weights=weights(model), losses=losses, embeddings=digest(model.encode(pairs["anchor"])))
