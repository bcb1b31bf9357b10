"""Where a real site keeps its privacy ledger.

The ledger belongs to the data. The site's folder, key and number all change with a new `deploy`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from fal_flower.runs.ledger import Ledger
from fal_flower.support import files
from fal_flower.support.errors import InputError, PublicError
from fal_flower.support.user_state import state_folder

_MISSING = (
    "its site.toml has a cap, and its data has no privacy ledger on its machine. If no private run "
    "has ever used this data, the site's owner creates one with `fal-flower ledger DATA_PATH "
    "--new`. Otherwise the owner brings the old one, with `fal-flower ledger DATA_PATH --from FILE`"
)


def ledger_path(data: str | Path) -> Path:
    """Return the path of the ledger of a real site's data, whether or not there is one yet."""
    mirrored = Path(data).expanduser().resolve().parts[1:]
    return state_folder().joinpath("ledgers", *mirrored, "ledger.safetensors")


def folder_ledger(site_folder: Path, client: int) -> Path:
    """Return where version 0.2 kept a site's ledger."""
    return site_folder / f"ledger-{client}.safetensors"


@contextmanager
def holding_ledger(data: str, site_folder: Path, client: int, *, capped: bool) -> Iterator[Path]:
    """Keep the ledger from any other site on the same data, which could overwrite a charge."""
    path = ledger_path(data)
    with _locked(path):
        if (old := folder_ledger(site_folder, client)).exists():
            _move(old, path)
        if capped and not path.exists():
            raise PublicError(_MISSING)
        yield path


def create_ledger(data: str | Path) -> None:
    path = ledger_path(data)
    with _locked(path):
        if path.exists():
            raise InputError(f"{data} has a ledger already, {path}; just start the site")
        files.replace(path, Ledger().encode())


def bring_ledger(data: str | Path, old: Path) -> None:
    path = ledger_path(data)
    if old.resolve() == path.resolve():
        raise InputError(f"{old} is this data's ledger already; just start the site")
    with _locked(path):
        _move(old, path)


def load_ledger(path: Path) -> Ledger:
    try:
        return Ledger.decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the ledger {path}: {error.strerror}") from None
    except ValueError:
        raise InputError(f"{path} is damaged, or is no ledger; restore it from a backup") from None


def _move(old: Path, path: Path) -> None:
    """The old file is renamed, or it could later stand in for a ledger that has spent more."""
    brought = load_ledger(old)
    ledger = load_ledger(path).joined(brought) if path.exists() else brought
    try:
        files.replace(path, ledger.encode())
        old.replace(old.with_name(f"{old.name}.moved"))
    except OSError as error:
        raise InputError(f"cannot move {old} to {path}: {error.strerror}") from None


def _locked(path: Path) -> AbstractContextManager[None]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {path.parent}: {error.strerror}; set XDG_STATE_HOME to a folder that "
            f"will last"
        ) from None
    return files.locked(
        path.parent, f"another site on the same data is using {path}; stop that one"
    )
