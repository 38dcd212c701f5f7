"""What an option is: one dataclass field that is also a flag, a YAML key and a line of the reference."""

import dataclasses
import math
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from maskllm.errors import UserError

T = TypeVar("T")
S = TypeVar("S", bound="Options")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null")
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def option(default: T, help: str, **rules: Any) -> T:
    """Declare a field of an `Options` class. `rules` are the fields of `Option` that have a default."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Option:
    name: str
    kind: type
    many: bool
    optional: bool
    default: object
    help: str
    positional: bool = False
    choices: tuple[str, ...] = ()
    unlisted: tuple[str, ...] = ()  # taken, but not offered
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None  # unlike the other two bounds, not itself allowed

    @property
    def flag(self) -> str:
        return self.name.upper() if self.positional else "--" + self.name.replace("_", "-")

    @property
    def description(self) -> str:
        shown = " ".join(map(str, self.default)) if isinstance(self.default, tuple) else self.default
        return (
            self.help if shown is None or shown is False or shown == "" else f"{self.help} Default: {shown}."
        )

    def convert(self, value: object) -> object:
        """The checked value, from a Python value or from the text of a flag or YAML file."""
        if self.many:
            items = value if isinstance(value, list | tuple) else [] if value in (None, "") else [value]
            return tuple(self._convert_one(item) for item in items)
        if self.optional and (value is None or (isinstance(value, str) and value.lower() in _NULLS)):
            return None
        return self._convert_one(value)

    def _convert_one(self, given: object) -> object:
        value = _parse(given, self.kind)
        if value is None:
            raise UserError(f"{self.flag} must be {_KINDS[self.kind]}, not {given!r}.")
        if self.choices:
            value = str(value).strip().lower()
            if value not in (*self.choices, *self.unlisted):
                raise UserError(f"{self.flag} must be one of {', '.join(self.choices)}, not {given!r}.")
        if isinstance(value, int | float):
            if self.minimum is not None and value < self.minimum:
                raise UserError(f"{self.flag} must be at least {self.minimum}, not {given}.")
            if self.maximum is not None and value > self.maximum:
                raise UserError(f"{self.flag} must be at most {self.maximum}, not {given}.")
            if self.above is not None and value <= self.above:
                raise UserError(f"{self.flag} must be above {self.above}, not {given}.")
        return value


def _parse(value: object, kind: type) -> object:
    """None where `value` is not of that kind."""
    if value is None or isinstance(value, list | tuple | dict):
        return None
    if kind is str:
        return str(value)
    text = str(value).strip().lower()
    if kind is bool:
        return _BOOLEANS.get(text)
    # "2.000" is two to some people and two thousand to others.
    if kind is int and re.fullmatch(r"\d+\.\d{3}", text):
        return None
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    if kind is int:
        return int(text) if text.isdecimal() else int(number)
    return number


def _options_of(section: type) -> dict[str, Option]:
    found = {}
    hints = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        hint, parts = hints[field.name], typing.get_args(hints[field.name])
        found[field.name] = Option(
            name=field.name,
            kind=parts[0] if parts else hint,
            many=typing.get_origin(hint) is tuple,
            optional=type(None) in parts,
            default=field.default,
            **field.metadata,
        )
    return found


options_of: Callable[[type], dict[str, Option]] = cache(_options_of)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every section. Values are converted and checked on construction."""

    def __post_init__(self) -> None:
        for name, spec in options_of(type(self)).items():
            object.__setattr__(self, name, spec.convert(getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Refuse values that do not go together. Sections extend this, and call `super().check()`."""

    def section(self, kind: type[S], **changes: object) -> S:
        """The options of one section alone, so that `changes` need not suit the checks of the others."""
        return kind(
            **{name: getattr(self, name) for name in options_of(kind) if name not in changes}, **changes
        )
