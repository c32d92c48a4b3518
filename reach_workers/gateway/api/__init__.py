"""The JSON routes. To add one, write its handler and list an `ApiRoute` for it in that module's `ROUTES`."""

from reach_workers.gateway.api import admin, calls, chat, connections, events, files

ROUTES = [*calls.ROUTES, *chat.ROUTES, *events.ROUTES, *files.ROUTES, *connections.ROUTES, *admin.ROUTES]
