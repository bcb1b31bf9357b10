"""What to record, and to tell the user, when clients fail."""

from collections.abc import Mapping, Sequence

from flwr.app import Error

from fal_flower.federation.transport.messages import Code
from fal_flower.support.errors import InputError, RunError
from strategies.replies import NonFiniteError
from strategies.tally import Failure, QuorumError, is_excused


def status(failure: Failure) -> str:
    """Return the word for it in `clients.csv`."""
    code = Code(failure.code) if isinstance(failure, Error) else Code.REJECTED
    return (Code.FAILED if code in (Code.BAD_INPUT, Code.FORGOTTEN) else code).name.lower()


def lines(failures: Mapping[int, Failure], names: Sequence[str], *, simulated: bool) -> list[str]:
    return [
        f"{'client' if simulated and names[client] == str(client) else 'site'} {names[client]} "
        f"({status(failure)}): {_reason(failure).removeprefix(f'site {client}: ')}"
        for client, failure in failures.items()
    ]


def explained(
    error: QuorumError,
    names: Sequence[str],
    number: int,
    phase: str,
    *,
    simulated: bool,
    attacked: bool,
) -> Exception:
    """Return the error that ends a run whose round has too few sound replies."""
    faults = {client: why for client, why in error.failures.items() if not is_excused(why)}
    faults = faults or dict(error.failures)
    failures, told = list(faults.values()), lines(faults, names, simulated=simulated)
    if any(isinstance(failure, NonFiniteError) for failure in failures) and (
        simulated or not any(isinstance(failure, Error) for failure in failures)
    ):
        fix = (
            "the liars may have caused it, so add a defence or lower lr" if attacked else "lower lr"
        )
        return RunError(f"training diverged in round {number}; {fix}. {told[0]}")
    if not simulated:
        return RunError(
            f"round {number} has valid replies from {error.sound} of {error.asked} sites, and the "
            f"quorum is {error.needed}: {'; '.join(told)}"
        )
    if isinstance(first := failures[0], Error) and first.code == Code.BAD_INPUT:
        return InputError(first.reason)
    return RunError(f"round {number}, {phase}: {told[0]}")


def _reason(failure: Failure) -> str:
    return (failure.reason or "") if isinstance(failure, Error) else str(failure)
