"""What to record, and to tell the user, when clients fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Error

from fal_flower.federation.transport.messages import Code
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.events import Emit, Event
from strategies.replies import NonFiniteError
from strategies.tally import Failure, QuorumError, is_excused


def status(failure: Failure) -> str:
    """Return the word for it in `clients.csv`."""
    code = Code(failure.code) if isinstance(failure, Error) else Code.REJECTED
    return (Code.FAILED if code in (Code.BAD_INPUT, Code.FORGOTTEN) else code).name.lower()


@dataclass(frozen=True)
class Reporter:
    names: Sequence[str]
    emit: Emit
    simulated: bool
    attacked: bool

    def warn_of(self, failures: Mapping[int, Failure], heading: str) -> None:
        for client, failure in failures.items():
            self.emit(Event("warning", f"{heading}: {self._line(client, failure)}"))

    def explained(self, error: QuorumError, number: int, phase: str) -> Exception:
        """Return the error that ends a run whose round has too few sound replies."""
        faults = {client: why for client, why in error.failures.items() if not is_excused(why)}
        faults = faults or dict(error.failures)
        failures, told = list(faults.values()), [self._line(*fault) for fault in faults.items()]
        if any(isinstance(failure, NonFiniteError) for failure in failures) and (
            self.simulated or not any(isinstance(failure, Error) for failure in failures)
        ):
            fix = "the liars may have caused it, so add a defence or " if self.attacked else ""
            return RunError(f"training diverged in round {number}; {fix}lower lr. {told[0]}")
        if not self.simulated:
            return RunError(
                f"round {number} has valid replies from {error.sound} of {error.asked} sites, and "
                f"the quorum is {error.needed}: {'; '.join(told)}"
            )
        if isinstance(first := failures[0], Error) and first.code == Code.BAD_INPUT:
            return InputError(first.reason)
        return RunError(f"round {number}, {phase}: {told[0]}")

    def _line(self, client: int, failure: Failure) -> str:
        name = self.names[client]
        noun = "client" if self.simulated and name == str(client) else "site"
        reason = (failure.reason or "") if isinstance(failure, Error) else str(failure)
        return f"{noun} {name} ({status(failure)}): {reason.removeprefix(f'site {client}: ')}"
