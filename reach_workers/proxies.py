"""The variables that name an egress proxy, and which addresses go through it."""

import os
from base64 import b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

from reach_workers.errors import ConfigError

_PORTS = {"http": 80, "https": 443}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")  # to a proxy, these would mean its own


class Proxies:
    """`HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. As with curl, a name in lower case wins."""

    def __init__(self, env: Mapping[str, str]) -> None:
        named = {scheme: _value(env, f"{scheme}_proxy") for scheme in _PORTS}
        self._urls = {
            scheme: url if "://" in url else f"http://{url}" for scheme, url in named.items() if url
        }
        listed = _value(env, "no_proxy").lower().replace(",", " ").split()
        self._direct = ["*"] if "*" in listed else list(dict.fromkeys([*listed, *_THIS_MACHINE]))

    def url_for(self, scheme: str, host: str, port: int | None) -> str | None:
        """The proxy's URL, with any password in it. None for an address that is reached directly."""
        if scheme not in self._urls or self._is_direct(host, str(port or _PORTS[scheme])):
            return None
        return self._urls[scheme]

    def needed_for(self, addresses: Iterable[str]) -> bool:
        """Whether a request to any `host:port` among them could go through a proxy."""
        split = (each.rpartition(":") for each in addresses if not each.startswith("/"))
        return bool(self._urls) and not all(self._is_direct(host, port) for host, _, port in split)

    def variables(self) -> dict[str, str]:
        """For other libraries and programs, some of which read only one case."""
        named = {f"{scheme}_proxy": url for scheme, url in self._urls.items()}
        named |= {"no_proxy": ",".join(self._direct)} if named else {}
        return named | {name.upper(): value for name, value in named.items()}

    def urls(self) -> set[str]:
        return set(self._urls.values())

    def without_tls(self) -> dict[str, str]:
        """The variables that name an `https://` proxy, changed to plain HTTP on the same port."""
        changed = {}
        for name, url in self.variables().items():
            if url.lower().startswith("https://"):
                parts = urlsplit(url)
                changed[name] = f"http://{parts.netloc}{'' if parts.port else ':443'}"
        return changed

    def without_logins(self) -> "Proxies":
        urls = {scheme: urlsplit(url) for scheme, url in self._urls.items()}
        named = {f"{scheme}_proxy": f"{url.scheme}://{_address(url)}" for scheme, url in urls.items()}
        return Proxies(named | {"no_proxy": ",".join(self._direct)})

    def authorization(self, proxy: SplitResult, scheme: str) -> bytes | None:
        """The `Proxy-Authorization` for that proxy. If both variables name it, `scheme` chooses the login."""
        for each in sorted(self._urls, key=lambda each: each != scheme):
            if _address(url := urlsplit(self._urls[each])) == _address(proxy) and "@" in url.netloc:
                return b"Basic " + b64encode(unquote_to_bytes(f"{url.username}:{url.password or ''}"))
        return None

    def ports(self) -> set[int]:
        """Raises `ConfigError` for a proxy that cannot be used."""
        return {_port(url, f"{scheme.upper()}_PROXY") for scheme, url in self._urls.items()}

    def passwords(self) -> list[str]:
        return [unquote(password) for url in self._urls.values() if (password := urlsplit(url).password)]

    def _is_direct(self, host: str, port: str) -> bool:
        host = host.lower().strip("[]")
        return any(_covers(entry, host, port) for entry in self._direct)


def proxy_for(url: str) -> str | None:
    """By this process's environment. Libraries that read it themselves know no ranges in `NO_PROXY`."""
    parts = urlsplit(url)
    return Proxies(os.environ).url_for(parts.scheme, parts.hostname or "", parts.port)


def export_proxy_variables(env: Mapping[str, str]) -> None:
    """Libraries read them from the environment, not from `.env`."""
    os.environ.update(Proxies(env).variables())


def _value(env: Mapping[str, str], name: str) -> str:
    return env.get(name, "").strip() or env.get(name.upper(), "").strip()


def _address(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _covers(entry: str, host: str, port: str) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    name = entry.removesuffix(f":{port}").lstrip("*.").strip("[]")
    return entry == "*" or host == name or host.endswith(f".{name}")


def _port(url: str, variable: str) -> int:
    with suppress(ValueError):
        parts = urlsplit(url)
        # An unescaped / ? or # in a password would make its first half the port, or its user the host.
        if parts.scheme in _PORTS and parts.hostname and url.count("@") == parts.netloc.count("@"):
            return parts.port or _PORTS[parts.scheme]
    raise ConfigError(
        f"{variable} must be an http or https URL, such as http://user:password@proxy.example.com:3128, "
        "with any / ? or # in the password percent-encoded."
    )
