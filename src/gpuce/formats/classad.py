"""The syntax of ClassAds, the language of JDL files and of BLAH's messages. `expressions` gives it meaning."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from gpuce.model.errors import Refused

MAX_CHARACTERS = 256 << 10
MAX_NESTING = 32

Node = Tree[Token]

_GRAMMAR = r"""
    ?ad: record ";"? | _attributes -> record
    record: "[" _attributes "]"
    _attributes: attribute? (";" attribute?)*
    attribute: NAME "=" expression

    ?expression: either | either "?" expression ":" expression -> choice
    ?either: both ("||" both)*
    ?both: equality ("&&" equality)*
    ?equality: order | order ((EQUALS | IS) order)+ -> chain
    ?order: sum | sum (COMPARES sum)+ -> chain
    ?sum: product | product (SIGN product)+ -> chain
    ?product: unary | unary (TIMES unary)+ -> chain
    ?unary: postfix | (SIGN | NOT) unary -> prefixed
    ?postfix: atom | postfix "." NAME -> member | postfix "[" expression "]" -> item
    ?atom: STRING -> string | NUMBER -> number | NAME -> name | record | "(" expression ")"
         | "{" _items? "}" -> list
         | NAME "(" _items? ")" -> call
    _items: expression ("," expression)* ","?

    EQUALS: "==" | "!=" | "=?=" | "=!="
    IS.2: /is(nt)?\b/i
    COMPARES: "<=" | ">=" | "<" | ">"
    SIGN: "+" | "-"
    TIMES: "*" | "%" | /\/(?![*\/])/
    NOT: "!"
    NAME: /[A-Za-z_][A-Za-z0-9_]*/
    NUMBER: /([0-9]+\.[0-9]*|\.[0-9]+|0|[1-9][0-9]*)([eE][-+]?[0-9]+)?/
    STRING: /"(?:[^"\\]|\\.)*"/s

    %ignore /\s+/
    %ignore /(#|\/\/)[^\n]*/
    %ignore /\/\*.*?\*\//s
"""
_TYPOGRAPHIC = re.compile("[\u2018-\u201f\u00ab\u00bb]")
_DEPTH = {**dict.fromkeys("[{(", 1), **dict.fromkeys("]})", -1)}
_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", lexer="basic", start=["ad", "expression"], maybe_placeholders=False)


def parse_ad(text: str) -> Node:
    """A record, with or without its outer brackets."""
    return _parse(text, "ad")


def parse_expression(text: str) -> Node:
    return _parse(text, "expression")


def _parse(text: str, start: str) -> Node:
    if len(text) > MAX_CHARACTERS:
        raise Refused(f"it is longer than the limit of {MAX_CHARACTERS >> 10} KiB")
    parser: Any = _parser().parse_interactive(text, start=start)
    depth, last = 0, None
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            depth += _DEPTH.get(token, 0)
            if depth > MAX_NESTING:
                raise _error(text, token.start_pos, f"brackets nest deeper than the limit of {MAX_NESTING}")
            parser.feed_token(token)
            last = token
        tree: Node = parser.feed_eof(last)
    except UnexpectedCharacters as error:
        raise _explain(text, error.pos_in_stream or 0, last, set()) from None
    except UnexpectedToken as error:
        at = len(text.rstrip()) if error.token.type == "$END" else error.token.start_pos
        raise _explain(text, at, last, parser.accepts()) from None
    return tree


def _explain(text: str, at: int, last: Token | None, accepted: set[str]) -> Refused:
    """The likeliest cause of a syntax error, which is often a little before the place where it shows."""
    found = re.compile(r"\w{1,30}|/\*|\S|").match(text, at)[0]  # type: ignore[index]
    open_string = last is not None and last.type == "STRING" and "\n" in last
    start = last.start_pos or 0 if last is not None and open_string else at
    end = len(text) if found == '"' else at + 1
    if quote := _TYPOGRAPHIC.search(text, start, end):
        return _error(text, quote.start(), 'this is a typographic quote; type a plain " in its place')
    if open_string or (found == '"' and not accepted):
        return _error(text, start, 'this string is not closed; end it with ", and write \\" inside it')
    if found == "/*":
        return _error(text, at, "this comment is not closed; end it with */")
    if found == "'":
        return _error(text, at, 'text goes in double quotes, as in "text"')
    marks = {"EQUAL": "=", "SEMICOLON": ";", "COMMA": ",", "RSQB": "]", "RBRACE": "}", "RPAR": ")"}
    expected = [f"`{mark}`" for name, mark in marks.items() if name in accepted]
    wanted = "a value" if "STRING" in accepted else "a name" if "NAME" in accepted else " or ".join(expected)
    what = repr(found) if found else "end"
    return _error(text, at, f"unexpected {what}" + (f"; expected {wanted}" if wanted else ""))


def _error(text: str, at: int, message: str) -> Refused:
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    return Refused(f"line {line}, column {column}: {message}")


def unquote(literal: str) -> str:
    """A string that spans lines is joined with spaces, as CREAM's client does."""

    def unescape(match: re.Match[str]) -> str:
        if match[1] is None:
            return _ESCAPES.get(match[2], match[2])
        return bytes(int(octal, 8) for octal in match[1].split("\\")[1:]).decode("utf-8", "surrogateescape")

    return re.sub(r"((?:\\[0-3][0-7]{2}|\\[0-7]{1,2})+)|\\(.)", unescape, literal[1:-1].replace("\n", " "))


def format_ad(attributes: Mapping[str, str | int | None]) -> str:
    """On one line, and without those that are None."""

    def literal(value: str | int) -> str:
        if isinstance(value, int):
            return str(value)
        escaped = re.sub(r'["\\]', r"\\\g<0>", value)
        return '"' + re.sub(r"[\x01-\x1f\x7f]", lambda match: f"\\{ord(match[0]):03o}", escaped) + '"'

    given = [f"{name} = {literal(value)}" for name, value in attributes.items() if value is not None]
    return f"[ {'; '.join(given)} ]"
