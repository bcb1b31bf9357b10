"""Which of several sites, or files, differ from most."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from fal_flower.support.wording import joined


def disagreement(found: Mapping[str, str], key: Callable[[str], Hashable] = str) -> str:
    """Given a phrase about each name, say which differ from most. In a tie, the first is usual.

    >>> disagreement({"a": "has 3", "b": "has 1", "c": "has 1"})
    'a has 3, but b, like most, has 1'
    >>> disagreement({"a": "has 1", "b": "has 1"})
    ''
    """
    ((usual, count),) = Counter(map(key, found.values())).most_common(1)
    odd = [f"{name} {phrase}" for name, phrase in found.items() if key(phrase) != usual]
    if not odd:
        return ""
    first = next(name for name, phrase in found.items() if key(phrase) == usual)
    others = ", like most," * (2 * count > len(found))
    return f"{joined(odd, most=5)}, but {first}{others} {found[first]}"
