"""The ServerApp."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fal_flower.compute import reproducibly
from fal_flower.config.identity import run_path
from fal_flower.config.parse import paths, validate
from fal_flower.config.schema import Config
from fal_flower.errors import InputError
from fal_flower.events import Emit, Event
from fal_flower.federation import description
from fal_flower.federation.roster import Roster
from fal_flower.federation.rounds import Rounds
from fal_flower.launch.internals import flower_home
from fal_flower.models.build import build_checked_model
from fal_flower.recipes import build_recipe, build_strategy
from fal_flower.runs.folder import open_folder
from fal_flower.runs.resuming import check_resumable
from fal_flower.wording import listed


def make_server_app(emit: Emit) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        config = validate(context.run_config)
        for key, path in paths(config).items():
            if not Path(path).expanduser().is_absolute():
                raise InputError(
                    f"{key}={path} is a relative path, but Flower runs this app in a folder of "
                    f"its own; give an absolute one, such as $PWD/{path}"
                )
        _serve(grid, config, run_path(config, flower_home()), emit)

    return app


def _serve(grid: Grid, config: Config, path: Path, show: Emit) -> None:
    listeners: list[Callable[[Event], None]] = [show]

    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    known = check_resumable(path, config)
    roster = Roster(grid, config, emit, known.fingerprints if known else None)
    roster.gather()
    sites = [site for _, site in sorted(roster.sites.items())]
    data = known or description.combine(sites)
    if config.rho == "auto" and data.image_shape != (1, *[config.image_size or 8] * 2):
        raise InputError("rho is not set, and the sites' images are not the digits; give rho")
    if not known and (unseen := description.untrained_classes(sites)):
        emit(Event("warning", f"No client trains on {listed('test label', unseen)}"))

    with reproducibly(config.threads):
        model = build_checked_model(config, data.image_shape, len(data.classes))
    build_recipe(config, 1, torch.ones(len(data.classes)))  # a broken plug-in fails here, early
    strategy = build_strategy(config)
    initial = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    parameters = [name for name, weight in model.named_parameters() if weight.requires_grad]

    with open_folder(path, config, data, initial) as folder:
        listeners.append(folder.log)
        emit(Event("opened", str(path), folder.checkpoint.round, config.rounds))
        Rounds(config, roster, strategy, folder, parameters, emit).run()


def _log(event: Event) -> None:
    level = logging.WARNING if event.kind == "warning" else logging.INFO
    logging.getLogger("flwr").log(level, "%s", event)


app = make_server_app(_log)
