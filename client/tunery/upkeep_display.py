"""The lists of the commands that keep a team's database."""

from collections.abc import Sequence
from datetime import UTC, datetime

from tunery.display import duration, function_of, new_table, out
from tunery_core.upkeep import AuditEntry, Change, ListedDevice, Stale, Token

KEY_SHOWN = 12
_NOT_RACED = {"final": "not timed together", "withdrawal": "taken out of service", "load": "from a dump"}


def show_tokens(tokens: Sequence[Token]) -> None:
    if not tokens:
        out.print("No tokens. Make one with `tunery token create NAME --role admin`.")
        return
    table = new_table("id", "name", "role", "projects", "last used", "ends")
    for token in tokens:
        used = _day(token.last_used_at) if token.last_used_at else "never"
        table.add_row(token.id, token.name, token.role, ", ".join(token.projects), used, _end_of(token))
    out.print(table, soft_wrap=False)


def show_devices(devices: Sequence[ListedDevice]) -> None:
    if not devices:
        out.print("No devices yet. Each joins with its first worker or job.")
        return
    table = new_table("device", "kind", "state")
    for device in devices:
        table.add_row(device.name, device.kind, "retired" if device.retired else "default" * device.default)
    out.print(table, soft_wrap=False)


def show_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        out.print(f"{_minute(change.created_at)}  {function_of(change)} on {change.device}", style="bold")
        gain = f"{change.speedup:.2f} times as fast" if change.speedup else ""
        sides = (
            ("now", change.result, change.hint, change.latency_ms, gain),
            (
                "was",
                change.replaced,
                change.replaced_hint,
                change.replaced_ms,
                "" if gain else _NOT_RACED[change.cause],
            ),
        )
        for word, result, hint, ms, note in sides:
            out.print(
                "  ".join(filter(None, [f"  {word}", result, hint["rule"], duration(ms) if ms else "", note]))
            )


def show_stale(found: Sequence[Stale]) -> None:
    table = new_table("function", "workload", "has a result")
    for one in found:
        where = {
            "rules": "by older rules",
            "tvm": f"under TVM {one.tvm_version}",
            "device": f"for {one.device}",
            "withdrawn": "that is out of service",
        }
        table.add_row(function_of(one), one.workload[:KEY_SHOWN], where[one.why])
    out.print(table, soft_wrap=False)


def show_audit(entries: Sequence[AuditEntry]) -> None:
    if not entries:
        out.print("The audit log has no entry.")
        return
    table = new_table("when", "who", "did", "what")
    for entry in entries:
        table.add_row(_minute(entry.created_at), entry.actor, entry.action.replace("_", " "), entry.detail)
    out.print(table, soft_wrap=False)


def _end_of(token: Token) -> str:
    if token.revoked_at:
        return "revoked"
    if token.expires_at is None:
        return "never"
    return "expired" if token.expires_at <= datetime.now(UTC) else _day(token.expires_at)


def _day(when: datetime) -> str:
    return f"{when:%Y-%m-%d}"


def _minute(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M} UTC"
