"""What a set of trials says: which lead, what each field of a hint is worth, and how two differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunery_api.dashboard.formats import UNSET, duration, plain
from tunery_db.views.history import TrialLine


@dataclass(frozen=True)
class Field:
    """The trials that passed, by their value of one field, in the values' order."""

    name: str
    groups: dict[str, list[TrialLine]]
    # The fastest trial with its best value, and that with its worst.
    span: tuple[float, float]


@dataclass(frozen=True)
class Difference:
    name: str
    left: str
    right: str
    # Timings and workers differ as a rule, and are not marked.
    is_marked: bool


def cost(trial: TrialLine) -> float:
    """The latency, or the estimate if it was emulated. The trials of one device are all of one kind."""
    return trial.latency_ms or trial.estimated_ms or 0


def passed(trials: Sequence[TrialLine]) -> list[TrialLine]:
    return [trial for trial in trials if trial.status == "ok" and cost(trial)]


def flattened(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def beside(hint: Mapping[str, Any], base: Mapping[str, Any] | None) -> dict[str, Any]:
    """Its fields, and None for each that it leaves out and another hint of its rule has."""
    same_rule = base is not None and base.get("rule") == hint.get("rule")
    return flattened(hint) | {
        name: None for name in flattened(base or {}) if same_rule and name not in flattened(hint)
    }


def changes(hint: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    old = flattened(base)
    return {name: value for name, value in beside(hint, base).items() if old.get(name) != value}


def tables(facts: Any) -> dict[str, list[dict[str, Any]]]:
    """Those of a rule's facts that are lists of records, as a kernel's fragments are."""
    return {
        name: rows
        for name, rows in (facts.items() if isinstance(facts, dict) else ())
        if rows and isinstance(rows, list) and all(row and isinstance(row, dict) for row in rows)
    }


def described(trial: TrialLine) -> str:
    return ", ".join(f"{name} {plain(value)}" for name, value in flattened(trial.hint).items())


def varied_fields(trials: Sequence[TrialLine], rule: str) -> list[Field]:
    """The rule itself and its fields, where they took several values. The widest span comes first."""
    groups: dict[str, dict[str, list[TrialLine]]] = defaultdict(lambda: defaultdict(list))
    values: dict[str, Any] = {}
    good = passed(trials)
    unset = dict.fromkeys(
        name for trial in good if trial.hint["rule"] == rule for name in flattened(trial.hint)
    )
    for trial in good:
        fields = unset | flattened(trial.hint) if trial.hint["rule"] == rule else {"rule": trial.hint["rule"]}
        for name, value in fields.items():
            groups[name][plain(value)].append(trial)
            values[plain(value)] = value
    found = []
    for name, by_value in groups.items():
        fastest = [min(map(cost, group)) for group in by_value.values()]
        if len(fastest) > 1:
            ordered = {shown: by_value[shown] for shown in sorted(by_value, key=lambda v: _order(values[v]))}
            found.append(Field(name, ordered, (min(fastest), max(fastest))))
    return sorted(found, key=lambda field: field.span[0] / field.span[1])


def differences(left: TrialLine, right: TrialLine) -> list[Difference]:
    """A row for everything that either has, whether the two differ in it or not."""
    one, other = _properties(left), _properties(right)
    names = dict.fromkeys([*flattened(left.hint), *flattened(right.hint), *one, *other])
    rows = [(name, one.get(name, UNSET), other.get(name, UNSET)) for name in names]
    return [
        Difference(name, a, b, a != b and name not in ("range of timings", "worker")) for name, a, b in rows
    ]


def _properties(trial: TrialLine) -> dict[str, str]:
    facts = trial.facts if isinstance(trial.facts, dict) else {"facts": trial.facts} if trial.facts else {}
    listed = tables(facts)
    known = flattened({**facts, **(trial.resources or {}), **trial.hint})
    shown = {name: plain(value) for name, value in known.items() if name not in listed}
    for name, rows in listed.items():
        for number, row in enumerate(rows, 1):
            told = (f"{field} {plain(value)}" for field, value in row.items() if value is not None)
            shown[f"{name} {number}"] = ", ".join(told)
    if trial.timings_ms:
        shown["range of timings"] = f"{duration(min(trial.timings_ms))} to {duration(max(trial.timings_ms))}"
    return shown | ({"message": trial.message} if trial.message else {}) | {"worker": trial.worker}


def _order(value: Any) -> list[tuple[float, str]]:
    items = value if isinstance(value, list) else [value] * (value is not None)
    return [(item, "") if isinstance(item, int | float) else (0, plain(item)) for item in items]
