"""The server, its clients and what passes between them. Algorithms see only the names below."""

from fedminimax.federation.capabilities import Capability
from fedminimax.federation.clients import Clients
from fedminimax.federation.grouping import with_unequal_steps
from fedminimax.federation.messages import Reply
from fedminimax.federation.server import Server
from fedminimax.tasks import Batch

__all__ = ["Batch", "Capability", "Clients", "Reply", "Server", "with_unequal_steps"]
