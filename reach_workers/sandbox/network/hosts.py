"""From names to addresses: a sandbox's DNS server, and which addresses its declared names stand for.

What a sandbox asks of the machine's DNS server is answered from here. A name that it has not declared is
never looked up, so a query cannot carry data away.
"""

import asyncio
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from reach_workers.sandbox.network.rules import NetworkRules, canonical, lookup_advice, network_advice
from reach_workers.sandbox.network.system_calls import Address

if TYPE_CHECKING:
    import dns.message

_DNS_PORT = 53
_MOST_ADDRESSES = 20_000
_MOST_NAMES = 100  # for one address; a wildcard allows any number
_TTL_SECONDS = 5  # getaddrinfo does not tell the real one


class Hosts:
    def __init__(self, rules: NetworkRules, proxies: Iterable[str], refuse: Callable[[str], None]) -> None:
        self.rules = rules
        self._proxies = set(proxies)
        self._refuse = refuse
        self._names: dict[str, set[str]] = {}  # by address, the most recent last
        # Shared for a few seconds: an installer asks 100 times at once, and DNS servers drop such bursts.
        self._lookups: dict[str, asyncio.Task[list[str]]] = {}

    def names_of(self, address: str) -> list[str]:
        """The names by which the sandbox may have found this address, and then the address itself."""
        names = sorted(self._names.get(address, ()))
        if address in ("127.0.0.1", "::1"):
            names.append("localhost")  # curl and browsers know it without asking
        for first, *others in _lines("/etc/hosts"):
            if canonical(first) == address:
                names += map(canonical, others)
        return [*names, address]

    def check(self, address: str, port: int) -> bool:
        """Reports a refusal."""
        known = (address, *self._names.get(address, ()))
        if any(self.rules.allows(each, port) for each in known):
            return True
        if any(self.rules.allows(each, port) for each in self.names_of(address)):
            return True
        self._refuse(network_advice(min(known[1:], default=address), port))
        return False

    async def answer(self, wire: bytes) -> bytes | None:
        """None for what is no DNS query."""
        import dns.message  # slow to import, and many workers never need it

        try:
            query = dns.message.from_wire(wire)
            response = dns.message.make_response(query, recursion_available=True)
            [question] = query.question
        except (dns.exception.DNSException, ValueError):
            return None
        name = question.name.to_text(omit_final_dot=True)  # in its own case, so that a secret in it is masked
        try:
            if not self._may_look_up(name):
                self._refuse_name(name)
                response.set_rcode(dns.rcode.NXDOMAIN)
            elif question.rdtype in (dns.rdatatype.A, dns.rdatatype.AAAA):
                await self._add_addresses(response, canonical(name))
            else:
                await self._add_records(response)
        except (OSError, UnicodeError, dns.exception.DNSException) as error:
            missing = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
            response.set_rcode(dns.rcode.NXDOMAIN if missing else dns.rcode.SERVFAIL)
        return response.to_wire(max_size=0xFFFF, want_shuffle=False)

    async def serve_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """DNS over TCP."""
        while reply := await self.answer(
            await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
        ):
            writer.write(len(reply).to_bytes(2) + reply)
            await writer.drain()

    def _may_look_up(self, name: str) -> bool:
        return canonical(name) in self._proxies or self.rules.allows(name)

    def _refuse_name(self, name: str) -> None:
        # A resolver also tries a name with each search domain after it, and asks for the names of addresses.
        wanted = _without_search_domain(name)
        if not (self._may_look_up(wanted) or name.endswith(".arpa")):
            self._refuse(lookup_advice(wanted if "." in wanted else name))

    async def _add_addresses(self, response: "dns.message.Message", name: str) -> None:
        import dns.rrset

        [question] = response.question
        if name not in self._lookups:
            lookup = self._lookups[name] = asyncio.create_task(self._look_up(name))
            later = lookup.get_loop().call_later
            lookup.add_done_callback(lambda _: later(_TTL_SECONDS, self._lookups.pop, name))
        wants_ipv6 = question.rdtype == dns.rdatatype.AAAA
        addresses = [each for each in await self._lookups[name] if (":" in each) == wants_ipv6]
        if addresses:
            records = dns.rrset.from_text_list(question.name, _TTL_SECONDS, "IN", question.rdtype, addresses)
            response.answer.append(records)

    async def _look_up(self, name: str) -> list[str]:
        whole = name if _without_search_domain(name) == name else f"{name}."  # or it would be searched twice
        # Both families, since only that tells a name without IPv6 from a name that does not exist.
        found = await asyncio.get_running_loop().getaddrinfo(whole, None, type=socket.SOCK_STREAM)
        addresses = [str(address[0]).partition("%")[0] for *_, address in found]
        for address in map(canonical, addresses):
            self._names[address] = self._names.pop(address, set()) | {name}
            if len(self._names[address]) > _MOST_NAMES:
                self._names[address].remove(min(self._names[address] - {name}))
        while len(self._names) > _MOST_ADDRESSES:
            del self._names[next(iter(self._names))]
        return addresses

    async def _add_records(self, response: "dns.message.Message") -> None:
        """Such as the SRV and TXT records of a `mongodb+srv` address."""
        import dns.asyncresolver
        import dns.resolver

        [question] = response.question
        try:
            found = await dns.asyncresolver.resolve(question.name, question.rdtype, raise_on_no_answer=False)
        except dns.resolver.NXDOMAIN:
            response.set_rcode(dns.rcode.NXDOMAIN)
        else:
            response.answer += found.response.answer


def is_dns_server(address: Address) -> bool:
    if address.port != _DNS_PORT:
        return False
    return address.host in [
        each.partition("%")[0] for each in _resolver_option("nameserver") or ["127.0.0.1"]
    ]


def _without_search_domain(name: str) -> str:
    shortened = (name.removesuffix(f".{each}") for each in _resolver_option("search", "domain"))
    return min(shortened, key=len, default=name)


def _resolver_option(*keys: str) -> list[str]:
    return [canonical(each) for key, *values in _lines("/etc/resolv.conf") if key in keys for each in values]


def _lines(path: str) -> list[list[str]]:
    with suppress(OSError):
        lines = Path(path).read_text("utf-8", errors="replace").splitlines()
        return [words for line in lines if (words := line.partition("#")[0].split())]
    return []
