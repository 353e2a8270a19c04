"""The API's child process. It parses and analyses; it never compiles or runs a kernel."""

import json

from tvm import tirx

from tunery_api import calls
from tunery_backends.tvm_target import describe_target
from tunery_core.errors import BadInput
from tunery_core.evaluate import shape_of
from tunery_core.hint_json import group_hints, own_fields
from tunery_core.ir import dtype_of, roles
from tunery_core.plans import Explanation
from tunery_core.sandbox.child import serve
from tunery_core.script.bounds import index_ranges
from tunery_core.script.parse import parse
from tunery_core.script.read import read
from tunery_core.wire import Json
from tunery_rules import BUILT_IN
from tunery_rules.analysis.function import analyze
from tunery_rules.explain import describe, explain
from tunery_rules.planning import hint_data, parse_hint
from tunery_rules.registry import described, rules


def read_script(script: calls.Script) -> calls.Reading:
    workload, sizes = read(script.source, script.shape, script.spare_names)
    return calls.Reading(workload=workload, sizes=sizes)


def explain_workload(question: calls.OnDevice) -> Explanation:
    analysis = analyze(parse(question.workload.script), question.sizes)
    return explain(question.workload.key, analysis, question.device, question.pack)


def profile_workload(question: calls.OnDevice) -> calls.Profile:
    analysis = analyze(parse(question.workload.script), question.sizes)
    inputs, outputs = roles(analysis.func)
    safe = index_ranges(analysis.func, analysis.sizes)
    parameters = [
        calls.Parameter(
            dtype=dtype_of(param),
            shape=shape_of(param, analysis.sizes) if tirx.is_buffer_var(param) else None,
            size=analysis.sizes.get(param),
            read=param in inputs,
            written=param in outputs,
            allowed=(safe[param].start, safe[param].stop) if param in safe else None,
        )
        for param in analysis.func.params
    ]
    explanation = describe(question.workload.key, analysis, question.device)
    return calls.Profile(explanation=explanation, parameters=parameters)


def complete_hints(question: calls.Hints) -> calls.Completed:
    """With their defaults filled in, so that equal hints are spelled alike, and each only once."""
    plugins, packs = {rule.name: rule for rule in question.plugins}, []

    def flat(data: Json) -> Json:
        name = data.get("rule")
        if not isinstance(name, str) or name not in BUILT_IN.keys() | plugins:
            known = ", ".join([*BUILT_IN, *plugins])
            raise BadInput(
                f"a hint needs a `rule` that a worker has, one of {known}; this one has {str(name)[:80]}"
            )
        if name in rules() and (name not in plugins or plugins[name].version == rules()[name].version):
            rule, hint = parse_hint(data)
            packs.append(hint.packs)
            return hint_data(rule, hint)
        # Their values are for the worker to judge.
        if strange := [field for field in own_fields(data) if field not in plugins[name].fields]:
            raise BadInput(
                f"hint for {name}: {strange[0][:80]} is unknown; "
                f"the fields are {', '.join(plugins[name].fields)}"
            )
        return {"rule": name, **own_fields(data)}

    def whole(data: Json) -> Json:
        groups = {name: flat(own) for name, own in sorted(group_hints(data).items())}
        return flat(data) | ({"groups": groups} if groups else {})

    distinct = {json.dumps(hint, sort_keys=True): hint for hint in map(whole, question.hints)}
    return calls.Completed(hints=list(distinct.values()), packs=any(packs))


if __name__ == "__main__":
    serve(
        {
            calls.READ: read_script,
            calls.EXPLAIN: explain_workload,
            calls.PROFILE: profile_workload,
            calls.COMPLETE_HINTS: complete_hints,
            calls.RULES: lambda _: calls.Rules(rules=described()),
            calls.DESCRIBE_TARGET: lambda named: calls.Described(wanted=describe_target(named.target)),
        }
    )
