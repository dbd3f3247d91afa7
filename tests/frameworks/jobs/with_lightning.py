"""Lightning under both of its names, with accumulation, validation and checkpoints, and resumed."""

import lightning.pytorch
import pytorch_lightning
import torch
import torch.distributed as dist
from scenario import leave, scenario
from torch import nn
from torch.utils.data import DataLoader


def train(name, package, epochs, checkpoint=None):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

        def training_step(self, batch):
            if self.global_step not in own.steps:
                own.steps.append(self.global_step)
            return self.layers(batch).square().mean()

        def validation_step(self, batch):
            self.log("validation loss", self.layers(batch).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    with scenario(name) as own:
        model = Model()
        trainer = package.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=package.callbacks.ModelCheckpoint(name, "last"),
        )
        training = DataLoader(torch.randn(24, 8), 2)
        validation = DataLoader(torch.randn(12, 8), 2)
        trainer.fit(model, training, validation, ckpt_path=checkpoint)
        own.results += model.parameters()


dist.init_process_group("gloo")
train("first", lightning.pytorch, epochs=2)
train("resumed", lightning.pytorch, epochs=4, checkpoint="first/last.ckpt")
train("old name", pytorch_lightning, epochs=3, checkpoint="first/last.ckpt")
leave()
