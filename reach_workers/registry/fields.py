"""`Entry`, the base of the registry's pydantic models, and the types of their fields.

A validator gets scalars as text (see `documents`). It raises `ValueError` with words for the user, and a
message that starts with "must" or "does not" gets the name of the key in front.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Annotated, Any, Self, TypeVar, get_args

from msgspec import Struct
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from reach_workers.errors import RegistryError, spelt
from reach_workers.registry.documents import Place, QuotedScalar, Scalar, YamlMap, advice, plain, typed_value
from reach_workers.results import expressions

M = TypeVar("M", bound=BaseModel)
S = TypeVar("S", bound=Struct)
Steps = Sequence[str | int]  # the way to a value, as keys and positions

SPELLINGS = {
    "parameters": "input_schema",
    "inputSchema": "input_schema",
    "retrable_codes": "retryable_codes",
    "place": "in",
}
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_DECEPTIVE = re.compile(r"^[“”‘’„«「＂＇\s]|\s$|[\xa0\xad\u200b\u200e\u200f\u202a-\u202f\u2060-\u2069\ufeff]")
_LARGEST = 10**12  # Redis's Lua counts in doubles
_NOWHERE = YamlMap(Place("", 0))
_TEXT = "must be text; quote it if it holds ': ' or starts with '{' or '['"
_MAPPING = "must be a mapping of keys to values"
# Our words for pydantic's types of error.
_MESSAGES = {
    "string_type": _TEXT,
    "dict_type": _MAPPING,
    "model_type": _MAPPING,
    "greater_than_equal": "must be at least {ge:,}",
    "less_than_equal": "must be at most {le:,}",
}


def field(default: Any, description: str, **more: Any) -> Any:
    """A field with the description that editors show. A default of `...` makes it required."""
    if default == {}:
        return Field(default_factory=dict, description=description, **more)
    return Field(default, description=description, **more)


class _BadKey(str):
    """Stands in for the value of a key that is refused, to carry the reason through pydantic's error."""


class YamlModel(BaseModel):
    """A mapping in the registry. It has no public methods, which leaves every name free for a field."""

    model_config = ConfigDict(extra="forbid", defer_build=True)
    _source: YamlMap = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _read_keys(cls, source: Any, validate: Callable[[Any], Self]) -> Self:
        """Reads other spellings of keys, and takes a key with nothing after it as left out."""
        if not isinstance(source := {} if source is None else source, dict):
            raise ValueError(_MAPPING)
        known, values = keys_of(cls), {}
        for written, value in source.items():
            if written in known:
                values[written] = value
            elif (key := usual_spelling(written)) not in known:
                values[written] = _BadKey(f"unknown key {written!r}; {advice(written, known)}")
            elif source.get(key, values.get(key)) is not None and value is not None:
                first = locate(source, [key], _NOWHERE.place)[1]
                values[written] = _BadKey(f"{written!r} says the same as the key at {first}; keep one")
            elif value is not None:
                values[key] = _seconds(value) if written.endswith("_ms") else value
        entry = validate({key: value for key, value in values.items() if value is not None})
        entry._source = source if isinstance(source, YamlMap) else _NOWHERE
        return entry


class Entry(YamlModel):
    """One of our own models. It can tell where it was written, and which of its fields were."""

    @classmethod
    def empty(cls, place: Place) -> Self:
        """One with no field written. This spares pydantic building the model's validator."""
        entry = cls.model_construct()
        entry._source = YamlMap(place)
        return entry

    @property
    def source(self) -> YamlMap:
        return self._source

    def place_of(self, key: str) -> Place:
        """The line of the key or, if it is not written, of the entry."""
        return locate(self._source, [key], self._source.place)[1]

    def problem(self, key: str, message: str) -> RegistryError:
        return self.place_of(key).problem(message)

    def states(self, name: str) -> bool:
        return name in self.model_fields_set

    def stated(self, *names: str) -> dict[str, Any]:
        """Those of these fields that were written."""
        written = self.model_fields_set
        return {name: self.__dict__[name] for name in names if name in written} if written else {}

    def build(self, struct: type[S], **defaults: Any) -> S:
        """The struct, with each written field of the same name. Its own defaults fill the rest."""
        return struct(**defaults | self.stated(*struct.__struct_fields__))

    def merged(self, winner: Self) -> Self:
        both = winner.model_copy(update=self.stated(*self.model_fields_set - winner.model_fields_set))
        both._source = self._source.merged(winner._source)
        return both

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """In a validator: refuses the first of these fields that was written."""
        for name in self.stated(*names):
            raise invalid(f"`{name}` {reason}", name)


def read_entry(model: type[M], value: Any, place: Place, context: Any = None) -> M:
    """Raises `RegistryError` with every fault in the entry, each at its line."""
    try:
        return model.model_validate(YamlMap(place) if value is None else value, context=context)
    except ValidationError as error:
        raise RegistryError(_problem(each, value, place) for each in error.errors()) from None


@cache
def keys_of(model: type[BaseModel]) -> dict[str, None]:
    return dict.fromkeys(each.alias or name for name, each in model.model_fields.items())


def usual_spelling(key: str) -> str:
    return f"{key[:-3]}_seconds" if key.endswith("_ms") else SPELLINGS.get(key, key)


def _seconds(milliseconds: Any) -> Any:
    try:
        count = whole_number(milliseconds) if "." in milliseconds else number(milliseconds)
    except ValueError:
        return [milliseconds]  # which no number passes for
    return Scalar(count / 1000 if count % 1000 else int(count // 1000))


def invalid(message: str, *steps: str | int) -> ValidationError:
    """For a validator to raise about a value inside the one that it checks."""
    return all_invalid([(message, steps)])


def all_invalid(faults: Iterable[tuple[str, Steps]]) -> ValidationError:
    errors: list[Any] = [
        {"type": "value_error", "loc": tuple(steps), "input": None, "ctx": {"error": ValueError(message)}}
        for message, steps in faults
    ]
    return ValidationError.from_exception_data("registry", errors)


def locate(value: Any, steps: Steps, place: Place) -> tuple[str, Place]:
    """The last key on the way, as it was written, and the nearest line."""
    key = ""
    for step in steps:
        if isinstance(value, dict) and isinstance(step, str):
            step = (
                step if step in value else next((each for each in value if usual_spelling(each) == step), "")
            )
            if step not in value:
                continue
            key = step
        elif not (isinstance(value, list) and isinstance(step, int) and step < len(value)):
            continue
        place = value.places[step] if hasattr(value, "places") else place
        value = value[step]
    return key, place


def _problem(error: ErrorDetails, value: Any, place: Place) -> str:
    key, place = locate(value, error["loc"], place)
    details = error.get("ctx", {})
    if isinstance(error["input"], _BadKey):
        return f"{place}: {error['input']}"
    if error["type"] == "missing":
        return f"{place}: `{error['loc'][-1]}` is missing"
    if error["type"] in _MESSAGES:
        message = _MESSAGES[error["type"]]
        message = message if message is _TEXT else message.format(**details)
    else:
        message = str(details.get("error") or re.sub(r"^\w+ should", "must", error["msg"]))
    subject = f"`{key}` " if key else "this "
    return f"{place}: {subject if message.startswith(('must ', 'does not ')) else ''}{message}"


def written_as(model: type[Entry]) -> GetPydanticSchema:
    """Marks a field whose value is a struct, and which is written as this entry."""
    return GetPydanticSchema(
        lambda struct, handler: core_schema.no_info_after_validator_function(
            lambda entry: entry.build(struct), handler.generate_schema(model)
        )
    )


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(_TEXT)
    return value.strip()


def matching(pattern: str, wanted: str) -> BeforeValidator:
    compiled = re.compile(pattern)

    def check(value: Any) -> str:
        if not isinstance(value, str) or not compiled.fullmatch(value.strip()):
            raise ValueError(f"must be {wanted}")
        return value.strip()

    return BeforeValidator(check)


def choice(options: Sequence[str], **spellings: str) -> Callable[[Any], str]:
    meanings = {option.lower(): option for option in options} | spellings

    def choose(value: Any) -> str:
        written = value.strip().lower() if isinstance(value, str) else ""
        if written not in meanings:
            raise ValueError(f"must be one of {', '.join(options)}" + (f", not {value!r}" if written else ""))
        return meanings[written]

    return choose


def any_case(**spellings: str) -> GetPydanticSchema:
    """Marks a `Literal` whose options may be written in any letter case, or in these other spellings."""

    def lenient(literal: Any, handler: Any) -> core_schema.CoreSchema:
        options, schema = get_args(literal), handler(literal)
        schema["metadata"] = {"spellings": any_case_pattern([*options, *spellings])}  # for `json_schema`
        return core_schema.no_info_before_validator_function(choice(options, **spellings), schema)

    return GetPydanticSchema(lenient)


def any_case_pattern(words: Iterable[str]) -> str:
    """JSON Schema's regular expressions have no flag for this."""
    return "^(" + "|".join("".join(f"[{c.upper()}{c.lower()}]" for c in word) for word in words) + ")$"


def flag(value: Any) -> bool:
    if (found := FLAGS.get(value.strip().lower()) if isinstance(value, str) else None) is None:
        raise ValueError("must be true or false")
    return found


def number(value: Any, wanted: str = "a number") -> int | float:
    found = typed_value(re.sub(r"(?<=\d)_(?=\d{3})", "", value.strip())) if isinstance(value, str) else value
    if not isinstance(found, int | float) or isinstance(found, bool):
        raise ValueError(f"must be {wanted}")
    if found > _LARGEST:
        raise ValueError(f"must be at most {_LARGEST:,}")
    return found


def whole_number(value: Any) -> int:
    if isinstance(value, str) and re.match(r"\s*[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9])", value):
        raise ValueError(
            "must be written without a '.' before three digits, which may or may not mean thousands"
        )
    if (found := number(value, "a whole number")) != int(found):
        raise ValueError("must be a whole number")
    return int(found)


def _number_as_written(value: Any, check: ValidatorFunctionWrapHandler) -> int | float:
    """5 stays an integer, since 5.0 would change the digest of a tool."""
    check(found := number(value))
    return found


def checked_name(name: str) -> str:
    """A name that only looks right matches nothing, and leaves a field unmasked or a person unrestricted."""
    if not name.isascii() and (odd := _DECEPTIVE.search(name)):
        raise ValueError(f"{name!r} holds {spelt(odd[0])}; type it again without that")
    return name


def as_list(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    return value if isinstance(value, list) else [value]


def comma_list(value: Any) -> list[Any]:
    """`a, b` stands for `[a, b]`."""
    return value if isinstance(value, list) else _split(value, ",，")


def _split(value: Any, separators: str) -> list[Any]:
    if not isinstance(value, str):
        return [value]
    pieces = [piece.strip() for piece in re.split(f"[{separators}]", value)]
    if pieces == [value] and value:
        return [value]
    return [QuotedScalar(each) if _is_quoted(value) and len(pieces) == 1 else each for each in pieces if each]


def _is_quoted(value: Any) -> bool:
    return isinstance(value, QuotedScalar)


def _names(separators: str) -> BeforeValidator:
    """An unquoted item of a list may itself be several, as in `[a，b]`."""
    return BeforeValidator(
        lambda value: [
            name
            for item in comma_list(value)
            for name in (not _is_quoted(item) and _split(item, separators)) or [item]
        ]
    )


def _word(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(".+", word := value.strip()):
        raise ValueError("must be a word or a list of words")
    return checked_name(word)


def _field_path(value: Any) -> str:
    path = _word(value)
    if not _is_quoted(value) and re.search(r"[\s。．]", path):
        raise ValueError(f"write {path!r} with ',' between fields and a plain '.' between steps, or quote it")
    return path


@lru_cache(maxsize=1024)
def checked_expression(source: str) -> str:
    from jmespath.exceptions import JMESPathError

    try:
        expressions.check_path(source)
    except (JMESPathError, RecursionError):
        raise ValueError('must be JMESPath, such as data.items[0], code == `0` or "a-key"') from None
    except ValueError as error:
        raise ValueError(f"does not compile: {error}") from None
    return source


Text = Annotated[str, StringConstraints(strip_whitespace=True)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Key = Annotated[str, AfterValidator(checked_name)]
Flag = Annotated[bool, BeforeValidator(flag)]
Integer = Annotated[int, BeforeValidator(whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
Number = Annotated[float, WrapValidator(_number_as_written)]
AnyValue = Annotated[Any, AfterValidator(plain)]
Expression = Annotated[Text, AfterValidator(checked_expression)]
# Not split at a plain comma inside a list, which a role such as `cn=staff,ou=groups` holds.
Words = Annotated[tuple[Annotated[str, BeforeValidator(_word)], ...], _names("，、；")]
FieldPaths = Annotated[tuple[Annotated[str, BeforeValidator(_field_path)], ...], _names(",;，、；")]
SecretAlias = Annotated[
    str, matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "the name of a secret, such as SHOP_TOKEN, not its value")
]
SecretAliases = Annotated[tuple[SecretAlias, ...], BeforeValidator(comma_list)]
