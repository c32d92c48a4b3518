"""Tells approvers that a call is waiting, signed as Standard Webhooks specifies."""

import asyncio
import binascii
import hmac
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from reach_workers.errors import ConfigError
from reach_workers.events import Event
from reach_workers.logs import OutageLog, warn
from reach_workers.proxies import proxy_for
from reach_workers.results.summary import json_text
from reach_workers.settings import Settings
from reach_workers.store.outbox import WebhookDelivery, WebhookMessage, WebhookOutbox
from reach_workers.store.tables import AuditRow, iso_time, json_value, storable_text

if TYPE_CHECKING:
    import httpx

RETRY_SECONDS = (1, 2, 5, 15, 60, 300, 1800, 7200, 21600)
ANSWER_SECONDS = 10
_AT_ONCE = 16
_POLL_SECONDS = 0.5


def approval_message(row: AuditRow, event: Event) -> WebhookMessage:
    shown = ("call_id", "trace_id", "tool_name", "agent_id", "user_id", "rule")
    data = {name: getattr(row, name) for name in shown} | {
        "arguments": json_value(row.arguments or "null"),
        "approval": event.call and event.call.approval,
        "approval_url": event.result and event.result.approval_url,
    }
    data |= json_value(row.detail) if row.detail and event.call and event.call.reasons else {}
    data |= {"team": row.team} if row.team else {}
    body = json_text({"type": "approval_requested", "timestamp": iso_time(row.at), "data": data})
    return WebhookMessage(storable_text(row.call_id or ""), body)


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)  # often a credential itself, so it is never logged
    key: bytes = field(repr=False)

    @classmethod
    def from_settings(cls, settings: Settings) -> "Webhook | None":
        url = settings.get("APPROVAL_WEBHOOK")
        return cls(_checked_url(url), _signing_key(settings.get("WEBHOOK_SECRET"))) if url else None

    async def deliver(self, outbox: WebhookOutbox) -> None:
        """Sends the messages that are due, until it is cancelled."""
        import httpx

        outage = OutageLog("Sending webhooks")
        transport = httpx.AsyncHTTPTransport(proxy=proxy_for(self.url))
        async with httpx.AsyncClient(timeout=None, transport=transport) as client:
            while True:
                due = []
                with outage:
                    due = await asyncio.to_thread(outbox.claim, _AT_ONCE, ANSWER_SECONDS + 5)
                    failures = await asyncio.gather(*(self._post(client, each) for each in due))
                    for delivery, failure in zip(due, failures, strict=True):
                        await asyncio.to_thread(_record_attempt, outbox, delivery, failure)
                await asyncio.sleep(0 if len(due) == _AT_ONCE else _POLL_SECONDS)

    async def _post(self, client: "httpx.AsyncClient", delivery: WebhookDelivery) -> str | None:
        """Returns why the request failed, or None if it succeeded."""
        import httpx

        sending = client.stream("POST", self.url, content=delivery.body, headers=self._headers(delivery))
        try:
            async with asyncio.timeout(ANSWER_SECONDS), sending as response:
                return None if response.is_success else f"HTTP {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            return type(error).__name__

    def _headers(self, delivery: WebhookDelivery) -> dict[str, str]:
        now = str(int(time.time()))
        signature = hmac.digest(self.key, f"{delivery.id}.{now}.{delivery.body}".encode(), "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{b64encode(signature).decode()}",
        }


def _record_attempt(outbox: WebhookOutbox, delivery: WebhookDelivery, failure: str | None) -> None:
    again = failure and delivery.attempts < len(RETRY_SECONDS)
    if again:
        outbox.postpone(delivery, RETRY_SECONDS[delivery.attempts])
    else:
        outbox.remove(delivery, failure)
    if failure:
        then = "It will be sent again." if again else "That was the last attempt."
        warn("webhook_failed", f"The approval webhook failed: {failure}. {then}", call_id=delivery.call_id)


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise ConfigError("REACH_APPROVAL_WEBHOOK must be an http:// or https:// URL.")


def _signing_key(secret: str | None) -> bytes:
    advice = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'
    if not secret or secret == "whsec_":
        raise ConfigError(f"REACH_APPROVAL_WEBHOOK needs REACH_WEBHOOK_SECRET, to sign with. {advice}")
    if not secret.startswith("whsec_"):
        return secret.encode()
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        return b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise ConfigError(f"REACH_WEBHOOK_SECRET is not base64 after `whsec_`. {advice}") from None
