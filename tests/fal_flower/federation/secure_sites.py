"""Five real sites, with the keys and terms that `deploy` wrote, on a grid in this process."""

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from flwr.app import Context, RecordDict

from fal_flower.config.parse import load
from fal_flower.deploy.bundle import write_federation
from fal_flower.deploy.credentials import read_private_key
from fal_flower.deploy.site.terms import read_terms
from fal_flower.federation import client_app
from fal_flower.federation.server_app import make_server_app
from fal_flower.support.internals import set_message_id

STAGES = ("plan", "share", "mask", "confirm", "unmask")
SITES = range(5)


def node_config(folder):
    terms, path = read_terms(folder / "site.toml"), folder / "key"
    return terms.secure.node_config(terms.site, read_private_key(path), path)


def stage_of(message):
    plain = "plan" if message.metadata.message_type == "train" else message.metadata.message_type
    return next(iter(message.content.get("secure", [plain])))


class SecureSites:
    """The reply of each (site, stage) in `lost` never arrives. `heard` has all that were sent."""

    def __init__(self, keys, x, y):
        self.keys = keys | {"clients": 5, "rounds": 1, "secure-aggregation": True}
        self.lost, self.heard, self.events = set(), [], []
        self.states, self.nodes = defaultdict(RecordDict), {}
        write_federation(load(None, self.keys), Path("federation").absolute(), "host", 8000, {})
        for site in SITES:
            part = slice(30 * site, 30 * site + 20 + 2 * site)
            np.savez(f"{site}.npz", x=x[part], y=y[part] % 2)
            secure = node_config(Path(f"federation/site-{site}"))
            self.nodes[site] = {"partition-id": site, "data-path": f"{site}.npz", **secure}

    def run(self, out="out", **keys):
        folder = Path(out).absolute()
        self.config = load(None, self.keys | {"out": folder, "wait-timeout": 0.01} | keys).flat()
        app = make_server_app(lambda event: self.events.append(str(event)), simulated=False)
        app(self, Context(1, 0, {}, RecordDict(), self.config))
        return folder

    def forget_sums(self):
        for folder in list(Path("federation").glob("site-*/sums")):
            shutil.rmtree(folder)

    def get_node_ids(self):
        return [70 + site for site in self.nodes]

    def send_and_receive(self, messages, timeout):
        for message in messages:
            reply = self.answer(message)
            if (message.metadata.dst_node_id - 70, stage_of(message)) not in self.lost:
                yield reply

    def answer(self, message):
        set_message_id(message, str(len(self.heard)))
        site = message.metadata.dst_node_id - 70
        context = Context(1, 70 + site, self.nodes[site], self.states[site], self.config)
        self.heard.append((message, reply := client_app.app(message, context)))
        return reply
