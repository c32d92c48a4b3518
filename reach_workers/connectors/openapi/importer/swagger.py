"""The parts of Swagger 2.0 that a request needs, as OpenAPI 3 writes them."""

from reach_workers.connectors.openapi.importer.document import Json, is_set, listed
from reach_workers.connectors.openapi.spec import FORM

_MULTIPART = "multipart/form-data"
_STYLES = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}


def servers(root: Json) -> list[Json]:
    if not root.get("host"):
        return []
    schemes = listed(root.get("schemes"))
    scheme = "http" if "http" in schemes and "https" not in schemes else "https"
    host = str(root["host"]).rpartition("://")[2].rstrip("/")
    return [{"url": f"{scheme}://{host}/{str(root.get('basePath') or '').lstrip('/')}"}]


def parameter(old: Json) -> Json:
    """Also for a later document, where a parameter with its type beside its name is a common leftover."""
    if "schema" in old or "content" in old:
        return old
    return {"schema": {key: each for key, each in old.items() if key != "required"}, **_style(old), **old}


def request_body(parameters: list[Json], consumes: list[str]) -> Json:
    for each in parameters:
        if each["in"] == "body":
            media = {"schema": each.get("schema", {})}
            return each | {"content": dict.fromkeys(consumes or ["application/json"], media)}
    fields = [each for each in parameters if each["in"] == "formData"]
    if not fields:
        return {}
    required = [each["name"] for each in fields if is_set(each.get("required"))]
    properties = {each["name"]: each.get("schema") for each in fields}
    media = {
        "schema": {"type": "object", "properties": properties, "required": required},
        "encoding": {each["name"]: _style(each) for each in fields},
    }
    has_file = any(each.get("type") == "file" for each in fields)
    multipart = has_file or (_MULTIPART in consumes and FORM not in consumes)
    return {"required": bool(required), "content": {_MULTIPART if multipart else FORM: media}}


def _style(old: Json) -> Json:
    if old.get("type") != "array":
        return {}
    written = str(old.get("collectionFormat"))
    return {"explode": written == "multi"} | ({"style": _STYLES[written]} if written in _STYLES else {})
