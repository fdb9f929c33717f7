"""A plain PyTorch model under Lightning: python examples/lightning_module.py (needs lightning)."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import acsolve

CAP = "2MB"


def make_model():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 128, 0.0, batch_first=True), 4)


class Denoiser(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.model(batch + torch.randn_like(batch)), batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(model, folder):
    module = Denoiser(model)
    trainer = lightning.Trainer(max_epochs=1, barebones=True, default_root_dir=folder)
    trainer.fit(module, DataLoader(torch.randn(16, 128, 32), batch_size=4))
    return module.losses


if __name__ == "__main__":
    model = make_model()
    # Enable the module that `training_step` calls. Lightning never calls the LightningModule.
    acsolve.enable(model, peak=CAP)
    print(train(model, None), acsolve.explain(model), sep="\n")
