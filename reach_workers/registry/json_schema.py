"""The JSON Schema of a registry file, for editors. It comes from the models, of installed connectors too.

It accepts whatever loads, such as `${VARIABLE}` for a number or one word for a list, so it is looser than
`reach check`. It does catch unknown keys, missing fields, wrong choices and numbers out of range.
"""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from reach_workers.connectors.base import usable_connectors
from reach_workers.registry import models
from reach_workers.registry.fields import FLAGS, SPELLINGS, any_case_pattern
from reach_workers.registry.loading import secret_model

Schema = dict[str, Any]

_VARIABLE = r"\$\{"


def registry_schema() -> Schema:
    connectors = usable_connectors()
    tools = {each.tool_key: each.tool_model for each in connectors.values() if each.tool_key}
    upstreams = {
        key: each.entry_model(key) for key, each in connectors.items() if each.section == "upstreams"
    }
    sections: dict[str, tuple[type[BaseModel], str]] = {
        "upstreams": (models.UpstreamEntry, "The outside systems that tools share."),
        "roles": (models.RoleEntry, "Named sets of scopes."),
        "agents": (connectors["agent"].entry_model("agent"), "Who may call tools, and for whom."),
        "people": (models.PersonEntry, "Users, approvers and admins."),
        "secrets": (secret_model(), "Where a secret is, if not in the variable of its name."),
        "schedules": (models.ScheduleEntry, "Calls that start at set times."),
        "triggers": (models.TriggerEntry, "Calls that an event starts."),
    }
    every = [*tools.values(), *upstreams.values(), *(model for model, _ in sections.values())]
    found, shared = models_json_schema([(each, "validation") for each in every], schema_generator=_AsWritten)
    definitions, ref = shared["$defs"], {model: each for (model, _), each in found.items()}

    def by_key(kinds: dict[str, Any], otherwise: Schema) -> Schema:
        """The model that a key selects. Until one is typed, an editor offers each of those keys."""
        keys = {
            key: definitions[ref[each]["$ref"].rpartition("/")[2]]["properties"][key]
            for key, each in kinds.items()
        }
        schema = otherwise | {"properties": otherwise["properties"] | keys}
        for key, model in kinds.items():
            schema = {"if": {"type": "object", "required": [key]}, "then": ref[model], "else": schema}
        return schema

    entries = {section: ref[model] for section, (model, _) in sections.items()}
    entries["upstreams"] = by_key(upstreams, definitions.pop("UpstreamEntry"))
    entries["roles"] = {"if": {"type": "array"}, "else": entries["roles"]}
    # A tool with none of the keys is told that it lacks an `endpoint`.
    own = by_key(tools, definitions[tools["endpoint"].__name__])
    # OpenAI's function format has the fields of a tool under `function`, or beside `type`.
    definitions["Tool"] = {"if": {"anyOf": [{"required": ["function"]}, {"required": ["type"]}]}, "else": own}
    tool_list = {"type": ["array", "null"], "items": {"type": "object", "$ref": "#/$defs/Tool"}}
    properties = {
        "$schema": {"type": "string"},
        "team": {"type": "string", "description": "The team that owns this registry, if not the platform."},
        "tools": tool_list | {"description": "The tools to serve."},
    } | {
        section: {"description": about, "type": ["object", "null"], "additionalProperties": entries[section]}
        for section, (_, about) in sections.items()
    }
    mapping = {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Reach Workers registry",
        "if": {"type": "array"},
        "then": tool_list,
        "else": {
            "if": {"type": "object", "required": ["name"]},
            "then": {"$ref": "#/$defs/Tool"},
            "else": mapping,
        },
        "$defs": definitions,
    }


def _or_text(schema: Schema, pattern: str) -> Schema:
    """Also text that the registry reads as this type, or that a variable fills."""
    return schema | {"type": [schema["type"], "string"], "pattern": f"{pattern}|{_VARIABLE}"}


def _or_null(schema: Schema) -> Schema:
    if "anyOf" in schema:
        return schema | {"anyOf": [*schema["anyOf"], {"type": "null"}]}
    if "enum" in schema or "const" in schema:
        return {"anyOf": [schema, {"type": "null"}]}
    kinds = schema.get("type")
    return schema | {"type": [*([kinds] if isinstance(kinds, str) else kinds), "null"]} if kinds else schema


class _AsWritten(GenerateJsonSchema):
    """Widens pydantic's types to the ways in which a registry may write them."""

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: Any) -> Schema:
        return _or_text(super().int_schema(schema), r"^\s*[-+]?[0-9_]+\s*$")

    def float_schema(self, schema: Any) -> Schema:
        return _or_text(super().float_schema(schema), r"^\s*[-+]?[0-9_.eE]+\s*$")

    def bool_schema(self, schema: Any) -> Schema:
        return _or_text(super().bool_schema(schema), any_case_pattern(FLAGS))

    def literal_schema(self, schema: Any) -> Schema:
        spellings = schema.get("metadata", {}).get("spellings", "^$")
        other = {"type": "string", "pattern": f"{spellings}|{_VARIABLE}"}
        return {"anyOf": [{"enum": list(schema["expected"])}, other]}

    def tuple_schema(self, schema: Any) -> Schema:
        listed = super().tuple_schema(schema)
        one_entry = ["object"] if "$ref" in str(listed.get("items")) else []
        return listed | {"type": ["array", "string", "number", "boolean", *one_entry]}

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])  # `model_schema` allows null for every optional field

    def default_schema(self, schema: Any) -> Schema:
        found = super().default_schema(schema)
        if found.get("default") in (None, "", []):
            found.pop("default", None)  # an editor would fill it in
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        model = super().model_schema(schema)
        properties, required = model.get("properties", {}), model.get("required", ())
        properties |= {key: _or_null(each) for key, each in properties.items() if key not in required}
        for other, key in SPELLINGS.items():
            if key in properties:
                properties.setdefault(other, properties[key] | {"doNotSuggest": True})
        for key in [key for key in properties if key.endswith("_seconds")]:
            in_milliseconds = {"type": ["number", "string"], "description": f"{key}, in milliseconds."}
            properties.setdefault(
                key.removesuffix("seconds") + "ms", in_milliseconds | {"doNotSuggest": True}
            )
        for key in ("title", "description"):  # the class's name and docstring mean nothing to an author
            model.pop(key, None)
        return model if required else _or_null(model)
