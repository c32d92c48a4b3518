"""A secret store: `{netrc: HOST}` is that host's password in the file that $NETRC names."""

from netrc import netrc

from reach_workers.secret_stores import SecretStore


class Netrc(SecretStore):
    async def read(self, reference, env):
        entry = netrc(env["NETRC"]).authenticators(reference)
        return entry[2] if entry else ""
