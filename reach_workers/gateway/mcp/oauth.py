"""How an OAuth client learns where to get a token (RFC 9728)."""

from starlette.requests import Request
from starlette.routing import Route

from reach_workers.gateway.api.replies import Reply
from reach_workers.gateway.auth.tokens import words
from reach_workers.gateway.mcp.wire import PATH, Json
from reach_workers.gateway.services import Services

_WELL_KNOWN = "/.well-known/oauth-protected-resource"


def routes(services: Services) -> list[Route]:
    """The metadata that tells an OAuth client where to get a token (RFC 9728)."""

    async def metadata(_: Request) -> Reply:
        document: Json = {
            "resource": services.public_url + PATH,
            "resource_name": "Reach Workers",
            "bearer_methods_supported": ["header"],
        }
        if tokens := services.tokens:
            issuer = await tokens.issuer.metadata()
            document["authorization_servers"] = [issuer.issuer]  # clients compare it letter for letter
            # Entra refuses a sign-in without a scope, and takes the token's audience from it.
            usual = (f"{tokens.audience}/.default",) if issuer.cloud_instance_name else ()
            if scopes := words(services.settings.get("OIDC_SCOPES")) or usual:
                document["scopes_supported"] = scopes
        return Reply(200, document)

    return [Route(path, metadata) for path in (_WELL_KNOWN + PATH, _WELL_KNOWN)]


def challenge(services: Services) -> bytes:
    """The header of a 401."""
    return (
        f'www-authenticate: Bearer resource_metadata="{services.public_url}{_WELL_KNOWN}{PATH}"\r\n'.encode()
    )
