"""What the CPU's rules have in common."""

from tunery_rules.cpu.tiled.groups import are_twins, groups_of
from tunery_rules.hints import RuleSet

_DEFAULTS = (
    "cpu_attention",
    "cpu_quantized",
    "cpu_panels",
    "cpu_planes",
    "cpu_reduction",
    "cpu_elementwise",
    "cpu_scan",
    "cpu_top_k",
    "cpu_update",
)

RULE_SET = RuleSet(general="cpu_general", defaults=_DEFAULTS, groups=groups_of, alike=are_twins)
