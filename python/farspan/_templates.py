"""Jinja's sandbox, with what chat templates expect of transformers; see src/data/libraries.h."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_LISTENER = "farspan listener"  # no template can spell this variable


class _Generation(Extension):
    """{% generation %} writes its body unchanged, and tells the listener of it."""

    tags = {"generation"}  # noqa: RUF012, Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_announce", [nodes.ContextReference()])
        return nodes.CallBlock(call, [], [], body, lineno=line)

    def _announce(self, context: Context, caller: Callable[[], str]) -> str:
        body = caller()
        context[_LISTENER](body)
        return body


class _Namespace(Namespace):
    """Takes no private names, through which a template could pose as another kind of object."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        Namespace.__setitem__(self, name, value)


class _Dictionaries:
    """Makes them as `dict` does, without handing a template that type and all its methods."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        extensions=[_Generation, "jinja2.ext.loopcontrols"], trim_blocks=True, lstrip_blocks=True
    )
    sandbox.filters.update(tojson=_to_json)
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)
    sandbox.globals.update(dict=_Dictionaries(), namespace=_Namespace)
    return sandbox.from_string(source)


def render(source: str, variables: str) -> tuple[str, list[tuple[int, int]]]:
    parts: list[str] = []
    length = 0
    bodies: list[tuple[int, str]] = []
    listener = {_LISTENER: lambda body: bodies.append((length, body))}
    for part in _compile(source).generate(json.loads(variables) | listener):
        parts.append(part)
        length += len(part)
    text = "".join(parts)

    # Inside a macro, Jinja holds text back, so a body may lie later than it was announced.
    extents: list[tuple[int, int]] = []
    end = 0
    for earliest, body in bodies:
        start = text.find(body, max(earliest, end))
        if start < 0:
            raise ValueError("it alters the text of a {% generation %} block")
        end = start + len(body)
        extents.append((start, end))
    return text, extents
