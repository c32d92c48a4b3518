"""From a key or a token to who is asking, for every door of the gateway."""

from reach_workers.gateway.auth.authenticator import Authenticator
from reach_workers.gateway.auth.who import Identity, Unauthenticated

__all__ = ["Authenticator", "Identity", "Unauthenticated"]
