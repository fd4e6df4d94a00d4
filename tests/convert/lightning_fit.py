"""Fits a small model with Lightning on two CPU processes, and saves what each rank ends with in a folder."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.data import DataLoader

import sbnconv
from sbnconv.lightning import SyncBatchNormPlugin


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
        self.head = nn.Sequential(
            *(nn.Conv2d(4, 4, 1), BatchNormAct2d(4, act_layer=nn.SiLU)),
            *(nn.Conv2d(4, 4, 1), nn.SyncBatchNorm(4)),
            nn.BatchNorm2d(4),
        )
        self.double()

    def setup(self, stage):
        group = sbnconv.nn.make_process_group(2) if stage == "fit" else None
        sbnconv.convert(self, include="head.4", freeze=True, process_group=group)

    def training_step(self, batch):
        return self.head(self.backbone(batch)).exp().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.1)


class FreezeBackbone(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        pass


def batches():
    """Steps, ranks, and then each rank's batch."""
    return torch.randn(3, 2, 4, 3, 5, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def main(folder):
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[SyncBatchNormPlugin()],
        callbacks=[FreezeBackbone()],
        max_epochs=1,
        use_distributed_sampler=False,
        default_root_dir=folder,
        barebones=True,
    )
    model = Model()
    trainer.fit(model, DataLoader(batches()[:, trainer.global_rank], batch_size=None))
    torch.save(nn.Sequential(model.backbone, model.head), folder / f"rank{trainer.global_rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
