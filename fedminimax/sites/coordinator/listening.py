"""Listening for the sites, and telling them why the coordinator ends."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fedminimax.errors import DiskError, DivergedError, ReportedError
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.client_proxy import AdjournedError, ClientProxy, DismissedError, Talk
from fedminimax.sites.coordinator.dispatcher import Dispatcher
from fedminimax.sites.coordinator.grpc_server import listening
from fedminimax.sites.coordinator.journal import Journal
from fedminimax.sites.coordinator.presence import telling_presence
from fedminimax.sites.invitations import Address, Federation


@contextmanager
def serving(
    address: Address,
    manager: ClientManager,
    greet: Callable[[ClientProxy], Talk[None]],
    dispatcher: Dispatcher,
    has_begun: Callable[[], bool],
) -> Iterator[None]:
    """`has_begun` says whether there is anything on disk that a restart would go on with."""
    federation = manager.federation()
    with telling_presence(manager), listening(address, federation, manager, greet, dispatcher.serve) as address:
        try:
            _announce(address, federation, manager.journal)
            yield
        except BaseException as error:
            manager.close(_ending_of(error, has_begun()))
            raise


def _announce(address: Address, federation: Federation, journal: Journal) -> None:
    journal.say(f"Listening on {address}.")
    if address.is_loopback and not federation.address.is_loopback:
        hint = f"--listen 0.0.0.0:{federation.address.port}"
        journal.say(f"the invitations name {federation.address}. For other machines, give {hint}.", warning=True)
    elif federation.address.is_loopback and address.port != federation.address.port:
        journal.say(f"The invitations name {federation.address}, so join needs --address with this port.")


def _ending_of(error: BaseException, has_begun: bool) -> AdjournedError | DismissedError:
    """What the sites are told. They wait wherever a restart can go on from here."""
    if isinstance(error, KeyboardInterrupt):
        return AdjournedError(f"it got {signal.Signals(error.args[0] if error.args else signal.SIGINT).name}")
    if isinstance(error, DiskError) or not isinstance(error, ReportedError):  # Its files are its own affair.
        reason = f"the coordinator failed with {type(error).__name__}, and its own terminal says more"
    else:
        reason = str(error)
    if has_begun and not isinstance(error, DivergedError):
        return AdjournedError(reason)
    return DismissedError(f"the study has ended, since {reason}")
