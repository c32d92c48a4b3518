from pydantic import Field
from redis.asyncio import Redis

from reach_workers import ToolError
from reach_workers.connectors.base import Connector, ConnectorConfig


class Cache(Connector):
    """A Redis server whose keys an agent may read and write."""

    class Config(ConnectorConfig):
        host: str = Field(description="The server's host name.")
        port: int = Field(6379, ge=1, le=65535, description="Its port.")
        password_secret: str = Field(description="The secret that holds its password.")

    def tools(self):
        key = {"key": {"type": "string", "required": True, "description": "Such as user:42."}}
        value = {"value": {"type": "string", "required": True, "description": "The text to keep."}}
        return {
            "get": {"description": "Read one cached value.", "level": "L1", "input_schema": key},
            "set": {"description": "Store a value under a key.", "level": "L2", "input_schema": key | value},
        }

    def needs(self):
        config = self.config
        return {"network": [f"{config.host}:{config.port}"], "secrets": [config.password_secret]}

    async def call(self, tool, arguments, ctx):
        config = self.config
        password = ctx.secrets[config.password_secret]
        async with Redis(host=config.host, port=config.port, password=password) as redis:
            if tool == "set":
                return {"stored": await redis.set(arguments["key"], arguments["value"])}
            if (value := await redis.get(arguments["key"])) is None:
                raise ToolError(f"Nothing is cached under {arguments['key']!r}.")
            return {"value": value.decode()}
