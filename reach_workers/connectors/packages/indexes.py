"""This machine's settings for npm, pip and uv, as an installer in a sandbox needs them.

No index is named here. npm and uv are asked for theirs, and an index is asked where its files are.
"""

import json
import os
import re
import ssl
import subprocess
import sys
from collections.abc import Iterable, Mapping
from configparser import Error as ConfigParserError
from configparser import RawConfigParser
from contextlib import suppress
from dataclasses import dataclass, field
from netrc import NetrcParseError, netrc
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

import httpx

from reach_workers.errors import ConfigError
from reach_workers.registry.servers import address

_NPM_SETTING = re.compile(
    r"(@.+:)?registry|//.+|_auth\w*|ca(file|\[\])?|strict-ssl|(https-|no)?proxy|nodedir|ignore-scripts"
    r"|before|min-release-age|legacy-peer-deps|fetch-[\w-]+"
)
_NPM_CREDENTIAL = re.compile(r"(^|:)_(auth\w*|password)$")
_LOGIN = re.compile(r"://[^\s/]*@")
_UV_INDEX = re.compile(r"UV_(DEFAULT_INDEX|INDEX|(EXTRA_)?INDEX_URL|FIND_LINKS)")
_UV_SETTING = re.compile(
    rf"{_UV_INDEX.pattern}|UV_(INDEX_\w+|INSECURE_HOST|EXCLUDE_NEWER|PRERELEASE|NATIVE_TLS|SYSTEM_CERTS"
    r"|HTTP_\w+|CONFIG_FILE|NO_CONFIG|OFFLINE)|XDG_CONFIG_DIRS"
)
_PIP_AS_UV = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "HTTPS_PROXY",
}
_ARCHIVE = re.compile(r"""["']([^"'\s]+\.(?:whl|tgz|tar\.gz))[#?"']""")


@dataclass
class IndexAccess:
    """How an installer reaches the indexes."""

    env: dict[str, str] = field(default_factory=dict)
    npm: dict[str, str] = field(default_factory=dict)  # lines of an .npmrc, as name -> whole text
    options: list[str] = field(default_factory=list)
    network: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    credentials: set[str] = field(default_factory=set)
    authorities: str | None = None  # a file of certificates, if the installer has its own
    proxy: str | None = None

    def allow(self, location: str) -> None:
        """A URL, or a folder or file on this machine."""
        parts = urlsplit(location)
        if parts.scheme in ("http", "https"):
            self.network.add(address(location))
            self.credentials.update(filter(None, [unquote(parts.password or parts.username or "")]))
        elif parts.scheme in ("", "file") and parts.path.startswith("/"):
            path = Path(unquote(parts.path))
            # The pages of an index in `simple` link to files beside that folder.
            self.read.add(str(path.parent if path.name == "simple" else path))

    def allow_downloads(self, page: str, headers: Mapping[str, str] | None = None) -> None:
        """An index may keep its files on another host, which only its links and redirects reveal."""
        # If the index cannot be reached, the installer will say so in its own words.
        with suppress(httpx.HTTPError, httpx.InvalidURL, OSError, ValueError), self._client() as client:
            listing = client.get(page, headers=headers)
            answers = [listing]
            if links := _ARCHIVE.findall(listing.text):
                file = urljoin(str(listing.url), links[-1])
                self.network.add(address(file))
                with client.stream(
                    "GET", file, headers=headers if address(file) == address(page) else None
                ) as got:
                    answers.append(got)
            self.network.update(address(str(hop.url)) for each in answers for hop in (*each.history, each))

    def _client(self) -> httpx.Client:
        trusted = ssl.create_default_context(cafile=self.authorities)
        return httpx.Client(follow_redirects=True, verify=trusted, proxy=self.proxy, timeout=15)

    def npmrc(self, *, with_credentials: bool) -> str:
        lines = self.npm.items()
        public = [line for name, line in lines if not (_NPM_CREDENTIAL.search(name) or _LOGIN.search(line))]
        return "\n".join(self.npm.values() if with_credentials else public)


def npm_access(npm: str, package: str, root: Path, env: Mapping[str, str]) -> IndexAccess:
    """npm does not print its credentials, so its files are read here, in its own order."""
    own = json.loads(_output([npm, "config", "list", "--json"], root, env))
    access, values = IndexAccess(), {}
    lines = [f"registry={own.get('registry', '')}"]
    for file in (Path(own["globalconfig"]), Path(own["userconfig"]), root / ".npmrc"):
        lines += file.read_text("utf-8-sig").splitlines() if file.is_file() else []
    for name, value in env.items():
        if found := re.fullmatch(r"(?i)npm_config_(.+)", name):
            lines.append(f"{found[1] if '/' in name else re.sub('(?!^)_', '-', found[1].lower())}={value}")
    for line in lines:
        line = re.sub(r"\$\{(\w+)\??\}", lambda found: env.get(found[1], ""), line)
        name, _, value = (part.strip().strip("\"'") for part in line.partition("="))
        if _NPM_SETTING.fullmatch(name) and value:
            access.npm[line if name.endswith("[]") else name], values[name] = line, value
    for name, value in values.items():
        if _NPM_CREDENTIAL.search(name):
            access.credentials.add(value)
        elif name.endswith(("registry", "proxy", "file", "nodedir")):
            access.allow(value)
    access.authorities, access.proxy = values.get("cafile"), values.get("https-proxy") or values.get("proxy")
    if registry := values.get(f"{package.partition('/')[0]}:registry") or values.get("registry"):
        registry = registry.rstrip("/") + "/"
        token = values.get(f"{registry.partition(':')[2]}:_authToken")
        access.allow_downloads(
            f"{registry}{package}/latest", {"Authorization": f"Bearer {token}"} if token else {}
        )
    return access


def uv_access(uv: str, package: str, env: Mapping[str, str]) -> IndexAccess:
    """uv's own settings if they name an index, and otherwise pip's, which uv does not read."""
    access = IndexAccess(env={name: value for name, value in env.items() if _UV_SETTING.fullmatch(name)})
    access.env["XDG_CONFIG_HOME"] = env.get("XDG_CONFIG_HOME") or str(Path.home() / ".config")
    files = [folder / "uv/uv.toml" for folder in (Path("/etc"), *_config_folders(env))]
    files = [each for each in (*files, Path(env.get("UV_CONFIG_FILE", "/"))) if each.is_file()]
    access.read.update(map(str, files))
    if not (
        any(map(_UV_INDEX.fullmatch, access.env)) or any(b"index" in each.read_bytes() for each in files)
    ):
        _follow_pip(access, _pip_settings(env))
    asking = [uv, "pip", "compile", "-", "--offline", "--quiet", "--no-header", "--python", sys.executable]
    listed = _output([*asking, "--emit-index-url", "--emit-find-links"], Path("/"), access.env)
    for option, location in re.findall(r"^(--\S+) (.+)$", listed, re.MULTILINE):
        is_index = option != "--find-links"
        if is_index and "--no-index" in access.options:
            continue
        access.allow(location)
        if is_index and location.startswith("http"):
            # A private index may have only the package, and a public one only what that depends on.
            for name in (re.sub(r"[-_.]+", "-", package).lower(), "pip"):
                access.allow_downloads(f"{location.rstrip('/')}/{name}/")
    access.credentials.update(value for name, value in access.env.items() if name.endswith("_PASSWORD"))
    return access


def _follow_pip(access: IndexAccess, pip: dict[str, str]) -> None:
    for name, variable in _PIP_AS_UV.items():
        # pip passes over a folder that is missing, where uv would stop.
        words = [word for word in pip.get(name, "").split() if not _is_missing(word)]
        if name.endswith("index-url"):
            words = list(map(_with_netrc_login, words))
        if words:
            access.env[variable] = ("," if name == "find-links" else " ").join(words)
    access.authorities, access.proxy = access.env.get("SSL_CERT_FILE"), access.env.get("HTTPS_PROXY")
    for location in filter(None, (access.authorities, access.proxy)):
        access.allow(location)
    # Like pip, go on to the next index if one has the package but no version that fits.
    access.env.setdefault("UV_INDEX_STRATEGY", "unsafe-first-match")
    if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        access.options.append("--no-index")


def _pip_settings(env: Mapping[str, str]) -> dict[str, str]:
    system, user = _config_folders(env)[:-1], _config_folders(env)[-1]
    files = [
        *(each / "pip/pip.conf" for each in system),
        Path("/etc/pip.conf"),
        Path.home() / ".pip/pip.conf",
    ]
    files += [user / "pip/pip.conf", Path(sys.prefix, "pip.conf"), Path(env.get("PIP_CONFIG_FILE", ""))]
    parser = RawConfigParser()
    try:
        parser.read([] if env.get("PIP_CONFIG_FILE") == os.devnull else files, "utf-8-sig")
    except (ConfigParserError, UnicodeError) as error:  # its text would quote a line, perhaps with a password
        raise ConfigError(
            f"A pip.conf cannot be read ({type(error).__name__}). Try `pip config list`."
        ) from None
    written = [each for name in ("global", "install") if name in parser for each in parser.items(name)]
    written += ((name[4:], value) for name, value in env.items() if name.startswith("PIP_"))
    return {name.lower().replace("_", "-"): value for name, value in written}


def _config_folders(env: Mapping[str, str]) -> list[Path]:
    """The system's, and last the user's."""
    system = (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [*map(Path, system), Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config")]


def _is_missing(location: str) -> bool:
    return location.startswith(("/", "file:")) and not Path(unquote(urlsplit(location).path)).exists()


def _with_netrc_login(url: str) -> str:
    """The sandbox does not get `.netrc`, which has the passwords of other hosts too."""
    parts = urlsplit(url)
    with suppress(OSError, NetrcParseError):
        if parts.hostname and not parts.password and (login := netrc().hosts.get(parts.hostname)):
            user, host = quote(login[0], safe=""), parts.netloc.rpartition("@")[2]
            return parts._replace(netloc=f"{user}:{quote(login[2] or '', safe='')}@{host}").geturl()
    return url


def source_hosts(packages: Iterable[str]) -> set[str]:
    """The hosts that a command names itself, as in `git+https://...` or `github:owner/name`."""
    text = " ".join(packages)
    hosts = set(map(address, re.findall(r"https?://[^\s/\"]+", text)))
    if "github.com:443" in hosts or re.search(r"(^| )(github:|[\w.-]+/[\w.-]+($|[ #]))", text):
        hosts |= {"github.com:443", "codeload.github.com:443"}
    return hosts


def _output(command: list[str], folder: Path, env: Mapping[str, str]) -> str:
    env = {"PATH": os.environ.get("PATH", os.defpath), **env}
    done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, encoding="utf-8")
    if done.returncode:
        said = _LOGIN.sub("://***@", done.stderr.strip()[:500])
        raise ConfigError(f"{Path(command[0]).name} cannot read this machine's settings: {said}")
    return done.stdout
