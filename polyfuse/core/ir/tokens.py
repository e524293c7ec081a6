"""The IR's text as indented lines of tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from polyfuse.core.errors import InvalidIR

MAX_CHARACTERS = 1 << 26
MAX_NESTING = 48
MAX_DIGITS = 40

_T = TypeVar("_T")
_TOKEN = re.compile(
    r"""[A-Za-z_][A-Za-z0-9_]*
    | [0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?
    | "(?:[^"\\]|\\.)*+"
    | ->|//|<<|>>|[<>=!]=
    | \#.*
    | [^ \t]""",
    re.VERBOSE,
)


def is_name(token: str) -> bool:
    return token.isidentifier() and token.isascii()


class Line:
    """One line, a position in it, and the lines that are indented under it."""

    def __init__(self, number: int, text: str) -> None:
        self.number, self.text = number, text
        self.indent = len(text) - len(text.lstrip(" "))
        self.tokens: list[str] = _TOKEN.findall(text)
        if self.tokens and self.tokens[-1][0] == "#":
            self.tokens.pop()
        self.block: list[Line] = []
        self.at = self._depth = 0

    def fail(self, problem: str, at: int | None = None) -> NoReturn:
        starts = [match.start() for match in _TOKEN.finditer(self.text)] + [len(self.text)]
        column = starts[min(max(self.at if at is None else at, 0), len(starts) - 1)]
        left = max(column - 80, 0)
        shown = "".join(c if c.isprintable() else " " for c in self.text[left : column + 40])
        pointer = " " * (column - left) + "^"
        raise InvalidIR(
            f"line {self.number}, column {column + 1}: {problem[:300]}\n  {shown}\n  {pointer}"
        )

    def expected(self, what: str) -> NoReturn:
        found = repr(self.peek()[:40]) if self.peek() else "the end of the line"
        self.fail(f"expected {what}, found {found}")

    def peek(self, ahead: int = 0) -> str:
        """A coming token, or "" past the end."""
        at = self.at + ahead
        return self.tokens[at] if at < len(self.tokens) else ""

    def take(self) -> str:
        token = self.peek()
        self.at += 1
        return token

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.expected(repr(token))

    def name(self) -> str:
        return self.take() if is_name(self.peek()) else self.expected("a name")

    def at_number(self) -> bool:
        return "0" <= self.peek()[:1] <= "9"

    def number_literal(self) -> int | float:
        if not self.at_number():
            self.expected("a number")
        if len(self.peek()) > MAX_DIGITS:
            self.fail(f"a number may have at most {MAX_DIGITS} characters")
        token = self.take()
        return int(token) if token.isdigit() else float(token)

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        number = self.number_literal()
        if not isinstance(number, int):
            self.fail("expected a whole number", self.at - 1)
        return sign * number

    def string(self) -> str:
        if not self.peek().startswith('"'):
            self.expected("a quoted string")
        try:
            return str(json.loads(self.take()))
        except ValueError:
            self.fail("a string must be closed, and escaped as in JSON", self.at - 1)

    def items(self, item: Callable[[], _T], *ends: str) -> list[_T]:
        """Items with commas between them, up to one of `ends`, which is not taken."""
        found = []
        while self.peek() not in ends:
            found.append(item())
            if not self.accept(","):
                break
        return found

    def enclosed(self, brackets: str, item: Callable[[], _T]) -> list[_T]:
        self.expect(brackets[0])
        found = self.items(item, brackets[1])
        self.expect(brackets[1])
        return found

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.fail(f"an expression may be nested at most {MAX_NESTING} deep")
        yield
        self._depth -= 1

    def finish(self) -> None:
        """The end of a line that opens no block."""
        if self.peek():
            self.expected("the end of the line")
        if self.block:
            self.block[0].fail("this line is indented, but the one before opens no block")

    def open_block(self) -> list[Line]:
        self.expect(":")
        if self.peek():
            self.expected("the end of the line")
        return self.block


def outline(text: str) -> list[Line]:
    """The outermost lines of a text, each holding those that are indented under it."""
    if len(text) > MAX_CHARACTERS:
        raise InvalidIR(f"IR text may have at most {MAX_CHARACTERS} characters, not {len(text)}")
    top: list[Line] = []
    enclosing: list[Line] = []
    for number, content in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        line = Line(number, content)
        if not line.tokens:
            continue
        if content[line.indent] == "\t":
            line.fail("indent with spaces, not tabs")
        while enclosing and enclosing[-1].indent >= line.indent:
            enclosing.pop()
        siblings = enclosing[-1].block if enclosing else top
        if siblings and siblings[0].indent != line.indent:
            line.fail("the indentation matches no enclosing block")
        if len(enclosing) >= MAX_NESTING:
            line.fail(f"blocks may be nested at most {MAX_NESTING} deep")
        siblings.append(line)
        enclosing.append(line)
    return top
