"""The second peer: one process of pfl-research's FedAvg, with foolbox's attack.

It runs in an environment of its own, and reads the network, the keys and the shards from a folder.
pfl averages only the parameters, so each process keeps its own BatchNorm statistics.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.common_types import Population
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from experiments.benchmarks.foolbox_step import attack


class Adversarial(nn.Module):
    def __init__(self, network: nn.Module, rho: float) -> None:
        super().__init__()
        self.network, self.rho = network, rho

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        x_adv = attack(self.network, x, y, self.rho)
        return cross_entropy(self.network.train()(x_adv), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        inputs = {"clean": x, "robust": attack(self.network, x, y, self.rho)}
        with torch.no_grad():
            right = {name: self.network(each).argmax(1) == y for name, each in inputs.items()}
        return {name: Weighted(int(each.sum()), len(y)) for name, each in right.items()}


class ScoredOnce(FederatedAveraging):  # type: ignore[misc]
    """pfl would also score each client before and after its training, which we do not."""

    def simulate_one_user(self, model: Any, user_dataset: Any, central_context: Any) -> Any:
        if central_context.population == Population.TRAIN:
            central_context = replace(central_context, do_evaluation=False)
        return super().simulate_one_user(model, user_dataset, central_context)


class Printing(TrainingProcessCallback):  # type: ignore[misc]
    def after_central_iteration(self, metrics: Any, model: Any, *, central_iteration: int) -> Any:
        for name, value in metrics:
            if "robust" in str(name).lower():
                print(
                    f"robust accuracy on both splits, round {central_iteration}:",
                    value.overall_value,
                )
        return False, type(metrics)()


def _sites(folder: Path, clients: int, *splits: str) -> Any:
    def joined(arrays: Any, name: str, kind: str) -> Tensor:
        return torch.tensor(
            np.concatenate([arrays[f"{name}_{split}"] for split in splits]).astype(kind)
        )

    files = (np.load(folder / f"site-{client}.npz") for client in range(clients))
    data = [(joined(arrays, "x", "f4") / 255, joined(arrays, "y", "i8")) for arrays in files]

    def shuffled(client: int) -> Any:
        rows = torch.randperm(len(data[client][1]))
        return Dataset([each[rows] for each in data[client]])

    return FederatedDataset(shuffled, get_user_sampler("minimize_reuse", list(range(clients))))


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    keys = json.loads((folder / "keys.json").read_text())
    model = Adversarial(torch.load(folder / "model", weights_only=False), keys["rho"])
    sgd = partial(torch.optim.SGD, momentum=keys["momentum"], weight_decay=keys["weight-decay"])
    clients = keys["clients"]
    ScoredOnce().run(
        NNAlgorithmParams(keys["rounds"], keys["eval-every"], clients, clients),
        SimulatedBackend(
            _sites(folder, clients, "train"), _sites(folder, clients, "train", "test")
        ),
        PyTorchModel(model, sgd, torch.optim.SGD(model.parameters(), lr=1)),
        NNTrainHyperParams(
            local_num_epochs=keys["local-epochs"],
            local_learning_rate=keys["lr"],
            local_batch_size=keys["batch-size"],
        ),
        NNEvalHyperParams(local_batch_size=64),
        callbacks=[Printing()],
        send_metrics_to_platform=False,
    )
    torch.distributed.barrier()  # or Python may exit under a busy gloo thread, and abort


if __name__ == "__main__":
    main(Path(sys.argv[1]))
