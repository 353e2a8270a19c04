"""What the GPU's rules have in common."""

import json
from dataclasses import asdict

from tunery_core.devices import Device
from tunery_core.nodes import PrimFunc
from tunery_rules.cuda.general import nest_kernel
from tunery_rules.cuda.stages import groups_of
from tunery_rules.hints import FACTS, RuleSet
from tunery_rules.passes.compaction import plain_nests
from tunery_rules.passes.fragments import infer_fragments
from tunery_rules.passes.permuted_layout import check_annotations
from tunery_rules.writing.code import function_of

_UNFUSED = "mma", "wmma", "contraction", "reduction", "transpose", "elementwise", "scan", "top_k", "update"


def _checked(func: PrimFunc, device: Device) -> PrimFunc:
    check_annotations(func)
    table = [asdict(x) | {"registers": x.registers} for x in infer_fragments(func, device.card.arch)]
    return func.with_attr(FACTS, json.dumps({"fragments": table})) if table else func


RULE_SET = RuleSet(
    general="cuda_general",
    # Not `wgmma`: the others are what a search falls back on if that fails.
    defaults=tuple(f"cuda_{x}" for x in ("attention_mma", "attention", *_UNFUSED)),
    groups=groups_of,
    checked=_checked,
    runnable=lambda func: function_of(func, [nest_kernel(nest, 128) for nest in plain_nests(func)], {}),
)
