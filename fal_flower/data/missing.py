"""The texts that programs and people write where they have no value."""

import re
from collections.abc import Collection

AMONG_NUMBERS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null")
SPELLINGS = {*AMONG_NUMBERS, ".", "--", "<na>", "n.a.", "\\n", "#null!"}
_ALSO_WORDS = {"-", "--", ".", "none", "None", "NONE", "Na", "Nan"}
_NO_WORD = re.compile(r"[-+]?[0-9][0-9.,]*|true|false", re.I)
_CODE = re.compile(r"(?!YES$|NO$)[A-Z]{2,5}")


def may_be_missing(text: str) -> bool:
    return text.lower() in SPELLINGS


def missing_among(texts: Collection[str]) -> set[str]:
    """Return those of a column's different texts that can only mean an empty cell.

    >>> missing_among(["0", "1", "None"]), missing_among(["mild", "None", "NA"])
    ({'None'}, {'NA'})
    >>> missing_among(["EU", "NA"]), missing_among(["+", "-"])
    (set(), set())
    """
    marks = set(filter(may_be_missing, texts))
    others = [text for text in texts if text not in marks]
    if len(others) > 1 and all(map(_NO_WORD.fullmatch, others)):
        return marks
    among_codes = others and all(map(_CODE.fullmatch, others))
    return marks - _ALSO_WORDS - ({"NA"} if among_codes else set())
