"""A classifier under Lightning. With `both`, it has a CSV logger beside the one for TensorBoard."""

import sys

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


class Classifier(lightning.LightningModule):
    def __init__(self, hidden=16, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 2))

    def training_step(self, batch, _):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        scores = self.net(batch[0])
        self.log("val_loss", torch.nn.functional.cross_entropy(scores, batch[1]), prog_bar=True)
        self.log("val_acc", (scores.argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def test_step(self, batch, _):
        self.log("test_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def loader(count):
    x = torch.randn(count, 4)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long()), 16)


torch.manual_seed(0)
logger = [TensorBoardLogger("tb"), CSVLogger("csv")] if "both" in sys.argv else True
trainer = lightning.Trainer(max_epochs=4, log_every_n_steps=4, logger=logger, accelerator="cpu")
trainer.fit(model := Classifier(), loader(256), loader(64))
torch.save({name: value.item() for name, value in trainer.callback_metrics.items()}, "truth.pt")
trainer.test(model, loader(64))
