"""`tune` says when only the general rule applied."""

import pytest

import tunery
from tests.support.commands import run
from tests.support.samples import buffer, function

RECURRENCE = function(
    f"{buffer('x', (64,))}, {buffer('y', (64,))}",
    """
y[0] = x[0]
y[1] = x[1]
for i in range(2, 64):
    y[i] = T.sin(y[i - 1]) * y[i - 2] * T.float32(0.5) + x[i]
""",
)


@pytest.mark.thorough
def test_the_command_gives_the_reasons_that_explain_gives(tmp_path):
    (path := tmp_path / "recurrence.py").write_text(RECURRENCE)
    done = run("tune", path, "--target", "cpu", "--trials", 2, "--json")
    assert done.returncode == 0 and "only cpu_general applies" in done.stderr
    for rule, reason in tunery.explain(RECURRENCE, "cpu").not_applicable.items():
        assert any(rule in line and line.endswith(reason) for line in done.stderr.splitlines())


@pytest.mark.thorough
def test_python_logs_it_unless_the_caller_chose_the_rule(caplog):
    tunery.tune(RECURRENCE, "cpu", hints=[{"rule": "cpu_general"}])
    assert not caplog.messages
    tunery.tune(RECURRENCE, "cpu", trials=2)
    (message,) = caplog.messages
    assert "only cpu_general applies" in message and "no normal form" in message
