import socket

import pytest

from reach_workers.errors import ConfigError
from reach_workers.keeper.process import retention_period
from reach_workers.keeper.webhook import Webhook
from reach_workers.ledger.streams import STREAM
from reach_workers.settings import Settings
from tests.keeper.support import event

HOOK = {"REACH_APPROVAL_WEBHOOK": "http://127.0.0.1:1/hook"}


def test_a_taken_metrics_port_is_one_clear_message(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ended = site.reach("keeper", "--metrics-port", str(taken.getsockname()[1]))
    assert ended.returncode == 1
    assert "--metrics-port" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_keeper_with_another_secret_key_stops_and_leaves_the_events(site):
    site.store.keys.create("agent", "bot")
    site.publish(event("waiting"))
    ended = site.reach("keeper", "--metrics-port", "0", SECRET_KEY="another")
    assert ended.returncode == 1
    assert "REACH_SECRET_KEY" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert site.redis.xlen(STREAM) == 1


@pytest.mark.parametrize("days", ["0", "-1", "nan", "inf", "30 days", "1,000"])
def test_unclear_retention_is_refused(tmp_path, days):
    with pytest.raises(ConfigError, match="REACH_AUDIT_DAYS"):
        retention_period(Settings(tmp_path, {"REACH_AUDIT_DAYS": days}))


@pytest.mark.parametrize(
    ("env", "named"),
    [
        (HOOK, "needs REACH_WEBHOOK_SECRET"),
        (HOOK | {"REACH_WEBHOOK_SECRET": "whsec_not base64!"}, "not base64"),
        ({"REACH_APPROVAL_WEBHOOK": "example.com/hook", "REACH_WEBHOOK_SECRET": "s"}, "https://"),
    ],
)
def test_an_unusable_webhook_is_refused(tmp_path, env, named):
    with pytest.raises(ConfigError, match=named):
        Webhook.from_settings(Settings(tmp_path, env))
