"""The gRPC server. TLS lets in only what the federation's authority has signed."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from fedminimax.errors import InputError
from fedminimax.sites import certificates, wire
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.client_proxy import AdjournedError, ClientProxy, DismissedError, RefusedError, Talk
from fedminimax.sites.invitations import MOST_SITES, Address, Federation
from fedminimax.sites.wire import ClosedError, MalformedError

# At most, for the sites to hear why the coordinator ends.
SECONDS_TO_CLOSE = 5
REVOKED = "this invitation is revoked. Ask for a new one."
USED = (
    "this invitation has been used, with another key. Give the --state-dir that it was used with. If that was not you, "
    "or the key is lost, have the invitation revoked and ask for a new one."
)


def _fingerprint(context: Any) -> str:
    return certificates.fingerprint(context.auth_context()["x509_pem_cert"][0].decode())


@contextmanager
def listening(
    address: Address, federation: Federation, manager: ClientManager, *talks: Callable[[ClientProxy], Talk[None]]
) -> Iterator[Address]:
    """Holds `talks` with each site that connects, one after another. Gives the address with its real port."""

    enrolling = threading.Lock()

    def enrol(request: pb.Pem, context: Any) -> pb.Pem:
        current, token, certificate = manager.federation(), _fingerprint(context), ""
        with enrolling, suppress(ValueError):
            certificate = current.enrol(token, request.text)
        if certificate:
            return pb.Pem(text=certificate)
        name = next((name for name, known in current.sites.items() if known == token), "")
        manager.journal.note(name or "a site", "was refused", f"its invitation is {'used' if name else 'revoked'}")
        return context.abort(grpc.StatusCode.PERMISSION_DENIED, USED if name else REVOKED)

    def join(incoming: Iterator[bytes], context: Any) -> Talk[None]:
        if not (name := manager.federation().site_with(_fingerprint(context))):
            manager.journal.note("a site", "was refused", "its invitation is revoked")
            context.abort(grpc.StatusCode.PERMISSION_DENIED, REVOKED)
        proxy = ClientProxy(name, incoming, context.cancel, manager.journal)
        if not context.add_callback(proxy.closed):
            return
        try:
            with manager.connecting(proxy), suppress(ClosedError, grpc.RpcError):
                for talk in talks:
                    yield from talk(proxy)
        except RefusedError as error:
            manager.journal.note(name, "does not take part", str(error))
        except AdjournedError as error:
            context.abort(grpc.StatusCode.ABORTED, str(error)[:800])
        except (DismissedError, InputError) as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:800])
        except MalformedError as error:
            manager.journal.note(name, "is cut off", f"it sent {error}")
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"this site sent {error}. Use the same release as it."[:800]
            )

    handler = grpc.method_handlers_generic_handler(
        wire.SERVICE,
        {
            wire.METHOD: grpc.stream_stream_rpc_method_handler(join),
            wire.ENROL: grpc.unary_unary_rpc_method_handler(enrol, pb.Pem.FromString, pb.Pem.SerializeToString),
        },
    )
    # gRPC would share a port with a second coordinator, and deal the sites between the two.
    options = [*wire.CONNECTION_OPTIONS, ("grpc.so_reuseport", 0), ("grpc.max_concurrent_streams", 4)]
    server = grpc.server(ThreadPoolExecutor(2 * MOST_SITES), [handler], options=options)
    certificate, key = (text.encode() for text in federation.coordinator)
    credentials = grpc.ssl_server_credentials(
        [(key, certificate)], federation.authority.certificate.encode(), require_client_auth=True
    )
    try:
        port = server.add_secure_port(str(address), credentials)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}: the port is in use, or the address is not this machine's. Change --listen."
        ) from None
    server.start()
    try:
        yield address._replace(port=port)
    finally:
        server.stop(SECONDS_TO_CLOSE).wait()
