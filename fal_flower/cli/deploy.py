"""`fal-flower deploy` and `fal-flower ledger`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fal_flower import auto
from fal_flower.cli.common import Words, console, short
from fal_flower.config import parse
from fal_flower.support.errors import InputError
from fal_flower.support.progress import note, warn
from fal_flower.support.wording import counted


def deploy(
    host: Annotated[str, typer.Option(help="The name or address at which sites reach the server.")],
    words: Words = None,
    sites: Annotated[
        int | None, typer.Option(min=1, help="The number of sites. It sets the clients key.")
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            min=1, max=65535, help="The port on which the server (Flower's SuperLink) listens."
        ),
    ] = 8000,
    public_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SITE=FILE",
            help="A site's number and its own public key file, such as 2=key.pub. May be repeated. "
            "Keys are generated for the other sites.",
        ),
    ] = None,
    out: Annotated[
        Path,
        typer.Option(
            help="A new folder, to hold a subfolder for the server, the operator and each site."
        ),
    ] = Path("federation"),
) -> None:
    """Write the TLS certificates, keys and start scripts for training across real machines."""
    from fal_flower.deploy.bundle import write_federation

    source, keys = parse.split_words(words or ())
    if sites is not None and str(keys.setdefault("clients", str(sites))) != str(sites):
        raise InputError(f"--sites {sites} disagrees with clients={keys['clients']}; give one")
    if auto.applies(source, keys) and "dataset" not in keys:
        raise InputError(
            "auto chooses keys from the data, and this machine sees none of the sites'. Give "
            "dataset= data like theirs and of about their size, or deploy the config.toml of a run"
        )
    try:
        config, warnings, choices = auto.configure(source, keys)
    except InputError as error:
        if auto.applies(source, keys):
            error.add_note("The data is read to choose the keys. To skip that, give a preset.")
        raise
    note(choices)
    warn(warning for warning in warnings if not warning.startswith("clients "))
    if config.partition == "natural" and "clients" not in config.model_fields_set:
        from fal_flower.data.shards import make_shards, with_clients

        try:
            config = with_clients(config, make_shards(config))
        except InputError as error:
            error.add_note("The data is read only to count its sites. To skip that, give --sites.")
            raise
    target = Path(parse.absolute(out))
    write_federation(config, target, host, port, _public_keys(public_key or []))

    def path(name: str) -> str:
        return shlex.quote(str(short(target / name)))

    console.print(f"Wrote {short(target)}. Give the server and each site its own folder. Then:\n")
    console.print(f"  on {host}:  {path('server/start.sh')}")
    console.print(f"  here, once:  {path('operator/register.sh')}")
    if config.protects_examples:
        console.print("  at each site new to private runs:  fal-flower ledger DATA_PATH --new")
    for site in range(config.clients):
        console.print(f"  at site {site}:  {path(f'site-{site}/start.sh')} DATA_PATH")
    console.print(f"  here:  {path('operator/run.sh')}")
    console.print(f"\nKeep {path('operator/secret')} to yourself: it is what lets you start runs.")


def ledger(
    data: Annotated[Path, typer.Argument(help="The site's data, as given to its start.sh.")],
    new: Annotated[
        bool, typer.Option("--new", help="Create one, for data that no private run has ever used.")
    ] = False,
    old: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="Move in a ledger from an earlier site folder, an earlier path of the data, or a "
            "backup. Its charges are added to any that are here.",
        ),
    ] = None,
) -> None:
    """Show, create or move in the privacy ledger of a real site's data."""
    from fal_flower.privacy.accounting import renyi_epsilon, shown
    from fal_flower.runs.site_ledger import bring_ledger, create_ledger, ledger_path, load_ledger

    if not data.exists():
        raise InputError(f"there is no data at {data}")
    if new and old:
        raise InputError("give --new or --from, not both")
    if new:
        create_ledger(data)
    if old:
        bring_ledger(data, old)
    path = ledger_path(data)
    if not path.exists():
        raise InputError(f"there is no ledger at {path}; give --new, or --from FILE")
    found = load_ledger(path)
    console.print(f"The ledger is {path}. Back it up after each run.")
    console.print(f"It holds {counted(len(found.runs), 'run')}.")
    if cap := found.cap:
        scores = [charge for account in found.runs.values() for charge in account.score_charges]
        console.print(
            f"Of its last run's cap of ε = {cap.epsilon:g} at δ = {cap.delta:g}, training has "
            f"spent {shown(cap.spent(found.charges))}, and the test people's scores "
            f"{shown(cap.spent(scores))}."
        )
    elif found.runs:
        spent = shown(renyi_epsilon(found.charges, 1e-5))
        console.print(f"Their training comes to ε = {spent} at δ = 1e-05.")


def _public_keys(entries: list[str]) -> dict[int, Path]:
    keys = {}
    for entry in entries:
        site, _, file = entry.partition("=")
        if not (site.isdecimal() and file) or int(site) in keys:
            raise InputError(f"--public-key takes SITE=FILE, once for a site, not {entry}")
        keys[int(site)] = Path(parse.absolute(file))
    return keys
