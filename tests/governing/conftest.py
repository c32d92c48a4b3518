from tests.fleet.support import api, fleet, own_fleet, shared_api  # noqa: F401
