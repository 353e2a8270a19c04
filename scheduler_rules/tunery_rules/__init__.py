"""(PrimFunc, device, hint) in, schedule out. `tunery_rules.planning` is the way in.

This module imports no TVM, so that a server can read the versions without it.
"""

# Raise it when something changes that every rule depends on, such as the analysis or the checks.
RULES_VERSION = 6

# Each rule's place in this package, and its own version. Its name begins with its kind of device.
BUILT_IN = {
    "cpu_attention": ("cpu.attention.rule:RULE", 3),
    "cpu_quantized": ("cpu.quantized.rule:RULE", 2),
    "cpu_panels": ("cpu.tiled.rules:PANELS", 4),
    "cpu_planes": ("cpu.tiled.rules:PLANES", 3),
    "cpu_contraction": ("cpu.contraction:RULE", 3),
    "cpu_reduction": ("cpu.reduction:RULE", 4),
    "cpu_elementwise": ("cpu.elementwise:RULE", 4),
    "cpu_scan": ("cpu.scan:RULE", 1),
    "cpu_top_k": ("cpu.top_k:RULE", 1),
    "cpu_update": ("cpu.update:RULE", 2),
    "cpu_inner_sums": ("cpu.inner_sums:RULE", 1),
    "cpu_general": ("cpu.general:RULE", 1),
    "cpu_imported": ("imported.rules:CPU", 1),
    "cuda_attention": ("cuda.attention.rules:PLAIN", 1),
    "cuda_attention_mma": ("cuda.attention.rules:MMA", 1),
    "cuda_attention_wgmma": ("cuda.attention.rules:WGMMA", 1),
    "cuda_mma": ("cuda.tensor.rules:MMA", 3),
    "cuda_wmma": ("cuda.tensor.rules:WMMA", 2),
    "cuda_wgmma": ("cuda.tensor.warpgroup.rule:RULE", 3),
    "cuda_contraction": ("cuda.contraction:RULE", 2),
    "cuda_reduction": ("cuda.reduction:RULE", 3),
    "cuda_transpose": ("cuda.transpose:RULE", 1),
    "cuda_elementwise": ("cuda.elementwise:RULE", 1),
    "cuda_scan": ("cuda.scan:RULE", 1),
    "cuda_top_k": ("cuda.top_k:RULE", 1),
    "cuda_update": ("cuda.update.rule:RULE", 1),
    "cuda_general": ("cuda.general:RULE", 1),
    "cuda_imported": ("imported.rules:CUDA", 1),
}


def built_in_versions(device_kind: str) -> dict[str, int]:
    return {name: version for name, (_, version) in BUILT_IN.items() if name.startswith(f"{device_kind}_")}
