"""What the rules say of a function before anything runs: its candidates, its groups and their reasons."""

from pydantic import Field

from tunery_core.wire import Frozen, Json


class Candidate(Frozen):
    """A hint, with the policy's estimate. An estimate only orders hints; it is not a timing."""

    hint: Json
    estimated_ms: float | None = None
    # The group that its flat fields govern; None for the whole function.
    group: str | None = None


class Group(Frozen):
    """Blocks that make one kernel or loop nest. Its hints and estimates are for it alone."""

    name: str
    blocks: list[str]
    # What it gets where no hint names it.
    default: Candidate
    candidates: list[Candidate]


class Plan(Frozen):
    """Hints, the most promising first; why a rule has none; and the groups, if there are several."""

    candidates: list[Candidate]
    not_applicable: dict[str, str]
    groups: list[Group]
    # The group that most of the candidates govern.
    main: str | None = None


class RuleInfo(Frozen):
    name: str
    backend: str
    package: str
    version: int
    fields: list[str]


class Explanation(Frozen):
    """What a function is, and which hints a search would try first."""

    workload: str
    device: str
    pattern: str
    flops: int
    # Its least traffic.
    bytes: int
    # Why the function is not a list of plain blocks, if so.
    no_normal_form: str | None
    # Its operations. Their fields may change between releases.
    blocks: list[Json]
    # By rule, why that has no hint.
    not_applicable: dict[str, str]
    # The first 20, each with its `hint`, `estimated_ms` and the `group` that it governs.
    hints: list[Candidate]
    # If there are several: each one's `name`, `blocks`, `default` hint and first `candidates`.
    groups: list[Group] = Field(default=[])
    # What was set aside in reading the function, such as its thread bindings.
    notice: str | None = None
