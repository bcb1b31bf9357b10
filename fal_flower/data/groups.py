"""Groups: the examples of one person, which must all lie on one side of any split."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fal_flower.config.schema import Config
from fal_flower.config.values import match, suggestion
from fal_flower.data.labels import Names, folded, renamed
from fal_flower.support.errors import InputError

_PEOPLE = (
    "patient|subject|participant|person|individual|volunteer|donor|speaker|writer|author|user|"
    "customer|member|student|employee|respondent|animal|pat|subj|usubj"
)
_NUMBER = "id|ids|uid|uuid|no|nr|nbr|num|number|code|key|identifier|name|#"
_PERSON_ID = re.compile(
    rf"(.* )?({_PEOPLE}|pt) ?({_NUMBER})( .*)?|id ({_PEOPLE})|mrn|pseudonym|pseudo id|"
    rf"(nhs|hospital|medical record) (no|number)"
)
_PERSON = re.compile(rf"({_PEOPLE})s?")
_ROW_ID = re.compile(r"id|uuid|(full |sur|last )?name")
_OTHER_ID = re.compile(r".+ (id|uid|uuid)|caseid|pid|rid|eid")
_MANY = 10  # ids, beyond which they are hardly the codes of a category
_NEARLY_ALL = 0.95

WHY = "One person's examples must not lie on both sides of the test split"


class Ids(NamedTuple):
    """What is in a column, or an array, that may name people."""

    count: int  # type: ignore[assignment]
    distinct: int
    repeats: bool
    """Whether a site has an id twice. Each site may number its rows from 1."""
    sample: Sequence[str]


def finds_groups(config: Config) -> bool:
    return config.group_column != "none" and config.run_format > 3


def names_people(heading: str) -> bool:
    """Whether the heading leaves no doubt.

    >>> [names_people(h) for h in ("PatientID", "subject#", "Patient No.", "patient_age", "id")]
    [True, True, True, False, False]
    """
    return bool(_PERSON_ID.fullmatch(_words(heading)))


def may_name_groups(heading: str, config: Config) -> bool:
    if not finds_groups(config):
        return False
    if config.group_column != "auto":
        return bool(match(config.group_column, [heading]))
    return names_people(heading) or bool(_PERSON.fullmatch(_words(heading)))


def group_heading(
    headings: Sequence[str], ids_of: Callable[[str], Ids], where: str, config: Config
) -> str | None:
    """Return the heading that names each example's group, or ask for it if that is unclear."""
    if not finds_groups(config):
        return None
    if config.group_column != "auto":
        if heading := match(config.group_column, headings):
            return heading
        raise InputError(
            f"group-column names {config.group_column}, which {where} does not have, or has as its "
            f"label or site{suggestion(config.group_column, headings)}"
        )
    verdicts = {heading: _verdict(heading, ids_of, config) for heading in headings}
    if config.protects_data:  # only a heading may decide, since the cells are other people's
        guessed = [h for h, verdict in verdicts.items() if verdict != "no" and not names_people(h)]
        verdicts |= dict.fromkeys(guessed, "unclear")
    people = [heading for heading, verdict in verdicts.items() if verdict == "people"]
    repeated = [heading for heading in people if config.protects_data or ids_of(heading).repeats]
    unclear = [heading for heading, verdict in verdicts.items() if verdict == "unclear"]
    if len(repeated) == 1:
        return repeated[0]
    if candidates := repeated or (not people and unclear):
        raise InputError(
            f"values repeat in {' and '.join(candidates[:3])} of {where}, and may name people. "
            f"{WHY}, so set group-column={candidates[0]} or another heading. If the examples are "
            f"independent, set group-column=none"
        )
    rows = [heading for heading, verdict in verdicts.items() if verdict == "rows"]
    return next(iter(people + rows), None)


def _verdict(
    heading: str, ids_of: Callable[[str], Ids], config: Config
) -> Literal["people", "rows", "unclear", "no"]:
    """`rows` is an id that seldom repeats. It is no feature, so grouping by it costs nothing."""
    words = _words(heading)
    features = [*config.listed("category-columns"), *config.listed("fixed-columns")]
    is_feature = bool(match(heading, features))
    if names_people(heading):
        if not ids_of(heading).count:
            return "no"
        return "unclear" if is_feature else "people"
    if is_feature or not any(p.fullmatch(words) for p in (_PERSON, _ROW_ID, _OTHER_ID)):
        return "no"
    ids = ids_of(heading)
    if _PERSON.fullmatch(words):
        if ids.distinct <= 2 or any(re.fullmatch(r"-?\d*[.,]0*[1-9]\d*", c) for c in ids.sample):
            return "no"  # yes and no, or a measurement
        numbered = ids.distinct >= _MANY or not any(map(str.isdecimal, ids.sample))
        if numbered and not words.endswith("s") and all(map(has_digit, ids.sample)):
            return "people"
    if not ids.repeats:
        return "no"
    if ids.distinct >= _NEARLY_ALL * ids.count:
        return "rows"
    counts_or_codes = _OTHER_ID.fullmatch(words) or words.endswith("s")
    return "no" if counts_or_codes and ids.distinct < _MANY else "unclear"


def has_digit(name: str) -> bool:
    return any(map(str.isdecimal, name))


def as_groups(ids: Names) -> Names:
    """Padding and letter case never tell two people apart."""
    return renamed(ids, folded)


def ids_in(values: Names) -> Ids:
    distinct = np.unique(values)
    return Ids(len(values), len(distinct), len(distinct) < len(values), distinct[:200].tolist())


def _words(heading: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)
    return " ".join(re.split(r"[-_.\s]+", spaced.lower())).strip()
