"""The parts of a hint as JSON, for whoever lacks its rules.

A hint is flat, with `groups` beside its own fields, so that stored hints need no conversion.
"""

from tunery_core.errors import BadInput
from tunery_core.wire import Json


def own_fields(hint: Json) -> Json:
    return {field: value for field, value in hint.items() if field not in ("rule", "groups")}


def group_hints(hint: Json) -> dict[str, Json]:
    """By the name of the group."""
    groups = {} if hint.get("groups") is None else hint["groups"]
    if not isinstance(groups, dict) or not all(
        isinstance(h, dict) and "groups" not in h for h in groups.values()
    ):
        raise BadInput("a hint's `groups` must map the names of groups to flat hints")
    return groups


def rules_in(hint: Json) -> set[str]:
    return {str(part.get("rule")) for part in (hint, *group_hints(hint).values())}
