"""Logs its loss through Hydra, and saves a result in Hydra's folder for the job."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig


@dataclass
class Config:
    lr: float = 0.1
    layers: int = 2


@hydra.main(config_name="config", version_base=None)
def main(config):
    for epoch in range(1, 4):
        logging.getLogger(__name__).info("epoch %d loss %.4f", epoch, config.lr / epoch)
    Path(HydraConfig.get().runtime.output_dir, "result.json").write_text(json.dumps({"val_acc": 1 - config.lr}))


ConfigStore.instance().store(name="config", node=Config)
main()
