"""Finds the authorization server of an MCP server and registers with it, as the MCP specification says.

The SDK's own client keeps a whole sign-in inside one request of one process. Ours spans a browser and any
gateway, so this uses the SDK's steps and models in their place. It blocks.
"""

from contextlib import suppress
from ipaddress import ip_address
from typing import Any, TypeVar

import httpx2
from mcp.client.auth import utils as sdk
from mcp.shared.auth import OAuthClientInformationFull, OAuthMetadata, ProtectedResourceMetadata
from mcp.shared.auth_utils import check_resource_allowed, resource_url_from_server_url
from msgspec.structs import replace
from pydantic import BaseModel, ValidationError

from reach_workers.catalog.connections import AccountProvider
from reach_workers.connections.oauth import (
    CLIENT_DOCUMENT_PATH,
    Authorization,
    ProviderError,
    client_metadata,
    http_client,
    unreachable,
)
from reach_workers.store.connections import OAuthClient

Model = TypeVar("Model", bound=BaseModel)

_METHODS = ("client_secret_basic", "client_secret_post", "none")


def discover(
    provider: AccountProvider, public_url: str, redirect_uri: str, more_scopes: tuple[str, ...]
) -> Authorization:
    """Raises `ProviderError`."""
    with http_client() as http:
        try:
            return _Discovery(provider, http).authorization(public_url, redirect_uri, more_scopes)
        except httpx2.HTTPError as error:
            raise unreachable(f"{provider.upstream} or its authorization server", error) from None


class _Discovery:
    def __init__(self, provider: AccountProvider, http: httpx2.Client) -> None:
        assert provider.mcp_url
        self._provider, self._http, self._url = provider, http, provider.mcp_url

    def authorization(
        self, public_url: str, redirect_uri: str, more_scopes: tuple[str, ...]
    ) -> Authorization:
        challenge = self._challenge()
        resource = self._resource_metadata(challenge)
        server = self._server_metadata(resource)
        wanted = sdk.get_client_metadata_scopes(sdk.extract_scope_from_www_auth(challenge), resource)
        scopes = self._provider.scopes or (*(wanted or "").split(), *more_scopes)
        if scopes and "offline_access" in (server.scopes_supported or ()):
            scopes += ("offline_access",)
        client = replace(
            self._client(server, public_url, redirect_uri),
            revocation_url=self._checked(server.revocation_endpoint) if server.revocation_endpoint else None,
            resource=self._provider.resource or self._resource_name(resource),
        )
        return Authorization(
            self._checked(server.authorization_endpoint),
            client,
            tuple(dict.fromkeys(scopes)),
            str(server.issuer),
            bool(server.authorization_response_iss_parameter_supported),
        )

    def _challenge(self) -> httpx2.Response:
        """The server's answer to a request without a token. Only its headers are read."""
        ask = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        accept = {"Accept": "application/json, text/event-stream"}
        response = self._http.send(
            self._http.build_request("POST", self._url, json=ask, headers=accept), stream=True
        )
        response.close()
        return response

    def _resource_metadata(self, challenge: httpx2.Response) -> ProtectedResourceMetadata | None:
        named = sdk.extract_resource_metadata_from_www_auth(challenge)
        urls = sdk.build_protected_resource_metadata_discovery_urls(named, self._url)
        found = self._first(urls, ProtectedResourceMetadata)
        if found and not check_resource_allowed(str(httpx2.URL(self._url)), str(found.resource)):
            raise self._refusal(f"it asks for tokens that are meant for {found.resource}")
        return found

    def _resource_name(self, resource: ProtectedResourceMetadata | None) -> str:
        return str(resource.resource) if resource else resource_url_from_server_url(self._url)

    def _server_metadata(self, resource: ProtectedResourceMetadata | None) -> OAuthMetadata:
        """A server of the 2025-03-26 revision names no authorization server: it is its own."""
        named = str(resource.authorization_servers[0]) if resource else None
        issuer = named or str(httpx2.URL(self._url).join("/")).rstrip("/")
        urls = sdk.build_oauth_authorization_server_metadata_discovery_urls(named, self._url)
        if not (found := self._first(urls, OAuthMetadata)):
            if named:
                raise self._refusal(f"its authorization server, {named}, publishes no metadata")
            paths = {"authorization": "authorize", "token": "token", "registration": "register"}
            usual = {f"{name}_endpoint": f"{issuer}/{path}" for name, path in paths.items()}
            return OAuthMetadata.model_validate({"issuer": issuer, **usual})
        if not sdk.issuers_match(str(found.issuer), issuer):
            raise self._refusal(f"its authorization server, {issuer}, calls itself {found.issuer}")
        if "S256" not in (found.code_challenge_methods_supported or ()):
            raise self._refusal(f"its authorization server, {issuer}, does not say that it supports PKCE")
        return found

    def _client(self, server: OAuthMetadata, public_url: str, redirect_uri: str) -> OAuthClient:
        provider, token_url = self._provider, self._checked(server.token_endpoint)
        if provider.token_url not in (None, token_url):
            raise self._refusal(f"its tokens come from {token_url}, and not from the registry's `token_url`")
        if provider.client_id:
            return OAuthClient(provider.client_id, token_url)
        # Registering comes first, since a gateway is often where no authorization server can reach it.
        if server.registration_endpoint:
            return self._register(server, token_url, redirect_uri)
        if sdk.should_use_client_metadata_url(server, public_url) and public_url.startswith("https:"):
            return OAuthClient(public_url + CLIENT_DOCUMENT_PATH, token_url)
        raise self._refusal("it lets no client register, so its `auth` needs a `client_id`")

    def _register(self, server: OAuthMetadata, token_url: str, redirect_uri: str) -> OAuthClient:
        """For each connection anew: a server that has forgotten a client would never tell us so."""
        offered = server.token_endpoint_auth_methods_supported or _METHODS
        method = next((each for each in _METHODS if each in offered), "none")
        about_us = client_metadata([redirect_uri]) | {"token_endpoint_auth_method": method}
        response = self._send("POST", server.registration_endpoint, json=about_us)
        with suppress(ValidationError):
            given = OAuthClientInformationFull.model_validate_json(response.content)
            method = given.token_endpoint_auth_method or (method if given.client_secret else "none")
            if response.is_success and method in _METHODS:
                return OAuthClient(given.client_id, token_url, given.client_secret, method)
        raise self._refusal(
            f"registering failed (HTTP {response.status_code}), so its `auth` needs a `client_id`"
        )

    def _first(self, urls: list[str], model: type[Model]) -> Model | None:
        for url in urls:
            response = self._send("GET", url)
            # An outage says nothing of whether the document exists, so it must not lead to a fallback.
            if response.status_code >= 500 or response.status_code == 429:
                raise ProviderError(f"{url} answered HTTP {response.status_code}.", transient=True)
            with suppress(ValidationError):
                if response.status_code == 200:
                    return model.model_validate_json(response.content)
        return None

    def _send(self, method: str, url: object, **options: Any) -> httpx2.Response:
        return self._http.send(self._http.build_request(method, self._checked(url), **options))

    def _checked(self, named: object) -> str:
        """The server must not send a code in the clear, nor send the gateway to its own network."""
        with suppress(httpx2.InvalidURL):
            url, home = httpx2.URL(str(named)), httpx2.URL(self._url)
            same_origin = (url.scheme, url.netloc) == (home.scheme, home.netloc)
            both_local = _is_loopback(url.host) and _is_loopback(home.host) and url.scheme == "http"
            if same_origin or both_local or (url.scheme == "https" and _is_public_name(url.host)):
                return str(named)
        raise self._refusal(f"it names {named}, which is not an https:// URL with a host's name")

    def _refusal(self, reason: str) -> ProviderError:
        return ProviderError(f"{self._provider.upstream} cannot be connected: {reason[:500]}.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _is_public_name(host: str) -> bool:
    """An address, in any of its spellings, does not end in a word."""
    _, dot, last = host.rstrip(".").rpartition(".")
    return bool(dot) and last[:1].isalpha() and last != "localhost"
