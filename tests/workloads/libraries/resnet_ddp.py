"""The ordinary job: a ResNet on four ranks, with random transforms in persistent workers, and a weight average."""

import torchvision_on_cpu  # noqa: F401

# isort: split
import copy

import lightning as L
import numpy as np
import torch
from PIL import Image
from results import digest, report, weights
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet
from torchvision.transforms import v2

RANKS, BATCH, STEPS, EPOCHS, CLASSES = 4, 4, 10, 3, 5
TO_TENSOR = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
AUGMENT = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4), v2.RandAugment()]


class Pictures(Dataset):
    def __init__(self, count, transforms):
        self.pixels = np.random.default_rng(count).integers(0, 256, (count, 24, 24, 3), dtype=np.uint8)
        self.transform = v2.Compose(transforms)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), index % CLASSES


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
        # Without the last two stages there are still weights for two of DDP's buckets.
        self.net.layer3 = self.net.layer4 = torch.nn.Identity()
        self.net.fc = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(128, CLASSES))

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS * EPOCHS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Average(L.Callback):
    """It has no `state_dict`."""

    def __init__(self):
        self.net, self.updates = None, 0

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if self.net is None:
            self.net = copy.deepcopy(module.net)
        self.updates += 1
        for mean, weight in zip(self.net.parameters(), module.net.parameters()):
            mean.lerp_(weight, 9 / (10 + self.updates))


L.seed_everything(0, workers=True)
training = Pictures(RANKS * BATCH * STEPS, [*AUGMENT, *TO_TENSOR, v2.RandomErasing()])
model, average = Classifier(), Average()
trainer = L.Trainer(
    max_epochs=EPOCHS,
    accelerator="cpu",
    devices=RANKS,
    strategy="ddp",
    callbacks=[average],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(
    model,
    DataLoader(training, BATCH, shuffle=True, num_workers=2, persistent_workers=True),
    DataLoader(Pictures(RANKS * BATCH, TO_TENSOR), BATCH, num_workers=1, persistent_workers=True),
)
if trainer.is_global_zero:
    report(
        weights=weights(model),
        average=weights(average.net),
        updates=average.updates,
        val_loss=digest(trainer.callback_metrics["val_loss"]),
    )
