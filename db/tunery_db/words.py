"""Texts as they are stored to be searched and sorted, so that a number counts as a whole."""

import re
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from tunery_db.database import Database

_TIMES = "\N{MULTIPLICATION SIGN}"
_NUMBER = re.compile(r"\d+")
_RANKED_CHARACTERS = 120


def searchable(texts: Iterable[str]) -> str:
    """Numbers are in brackets, so n=8 is no part of n=80. The sign in 8x8 is an x, as people type it."""
    words = " ".join(texts).replace("\0", "").encode(errors="replace").decode().lower().replace(_TIMES, "x")
    return " " + _NUMBER.sub(r"[\g<0>]", " ".join(dict.fromkeys(words.split())))


def holds(db: Database, column: Any, word: str) -> sa.ColumnElement[bool]:
    """A size, such as n=8, counts only with the whole of its name."""
    wanted = searchable([word])
    return contains(db, column, wanted if word.find("=") > 0 else wanted[1:])


def contains(db: Database, column: Any, text: str) -> sa.ColumnElement[bool]:
    return (sa.func.instr if db.engine.name == "sqlite" else sa.func.strpos)(column, text) > 0


def in_natural_order(text: str) -> str:
    """Each number has its length before it, so 8 comes before 16."""
    return _NUMBER.sub(lambda number: f"{len(number[0]):02}{number[0]}", text.lower())[:_RANKED_CHARACTERS]
