"""The ten tasks on which `auto` is measured. Run this module to write the data that four need.

The others read `data/heart` (Janosi et al., UCI), `data/ecg-beats.npz` (MIT-BIH, Moody and Mark
2001), `data/svhn-sample` (Netzer et al. 2011), `data/cifar10-subset.npz`, MNIST and the digits.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_wine

from fal_flower.data.image_arrays import resized
from fal_flower.data.readers.built_in import read_built_in

DATA = Path("data")

TASKS: dict[str, dict[str, Any]] = {
    "Heart disease": {
        "dataset": "data/heart",
        "drop-columns": "num",
        "category-columns": "cp,restecg,slope,thal",
        "rho": 0.05,
    },
    "Breast cancer": {
        "dataset": "data/breast-cancer.csv",
        "clients": 5,
        "partition": "dirichlet",
        "rho": 0.05,
    },
    "Intrusions": {"dataset": "data/intrusions.csv", "partition": "dirichlet", "rho": 0.05},
    "Heartbeats": {"dataset": "data/ecg-beats.npz", "input-kind": "signal", "rho": 0.005},
    "Digits": {"dataset": "digits", "rho": 0.1},
    "MNIST": {
        "dataset": "mnist",
        "train-size": 10_000,
        "test-size": 2000,
        "image-size": 14,
        "shared-percent": 2,
        "rho": 0.1,
    },
    "Rare clothes": {"dataset": "data/rare-clothes.npz", "rho": 0.05},
    "CIFAR-10": {
        "dataset": "data/cifar10-subset.npz",
        "train-size": 2500,
        "test-size": 2000,
        "image-size": 16,
        "rho": "2/255",
    },
}
UNSEEN: dict[str, dict[str, Any]] = {
    "Wine": {"dataset": "data/wine.csv", "clients": 3, "partition": "iid", "rho": 0.1},
    "House numbers": {
        "dataset": "data/svhn-sample",
        "image-size": 16,
        "clients": 4,
        "rho": "1/255",
    },
}
"""No rule was made or changed after a run on these."""

_FAMILIES = {
    "normal": "normal",
    "denial of service": "back land neptune pod smurf teardrop",
    "probe": "ipsweep nmap portsweep satan",
    "remote access": "ftp_write guess_passwd imap multihop phf spy warezclient warezmaster",
}


def intrusions() -> pd.DataFrame:
    """NSL-KDD's smaller training file (Tavallaee et al. 2009), labelled by family of attack."""
    rows = pd.read_csv(DATA / "nsl-kdd/train.csv.gz")
    family = {attack: name for name, attacks in _FAMILIES.items() for attack in attacks.split()}
    rows["label"] = rows.pop("attack").map(family)
    return rows.drop(columns="difficulty").dropna(subset="label")


def rare_clothes() -> dict[str, Any]:
    """Fashion-MNIST (Xiao et al. 2017) at 14 x 14, with classes of 2,000 down to 100 images.

    Each of its six sites has about half the images of the one before.
    """
    clothes, rng = read_built_in("fashion-mnist").train, np.random.default_rng(0)
    sizes = np.geomspace(2000, 100, 10).astype(int)
    rows = [np.flatnonzero(clothes.labels == str(label))[:size] for label, size in enumerate(sizes)]
    chosen, shares = clothes[np.concatenate(rows)], 0.5 ** np.arange(6)
    sites = rng.choice(len(shares), len(chosen), p=shares / shares.sum())
    return {"x": resized(np.asarray(chosen.inputs), 14), "y": chosen.labels, "site": sites}


def main() -> None:
    for name, load in (("breast-cancer", load_breast_cancer), ("wine", load_wine)):
        rows = load(as_frame=True).frame.rename(columns={"target": "label"})
        rows.to_csv(DATA / f"{name}.csv", index=False)
    intrusions().to_csv(DATA / "intrusions.csv", index=False)
    np.savez(DATA / "rare-clothes.npz", **rare_clothes())


if __name__ == "__main__":
    main()
