"""From an OpenAPI document to argument schemas, and to what the connector needs to build requests."""
