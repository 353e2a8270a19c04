"""The GPU benchmark. `pack`, `entries`, `candidates` and `dlight` need TVM; the rest runs without it.

Tunery enters the policy's first 8 distinct kernels, and for a product its best `cuda_mma` one and its best
`cuda_wgmma` ones with and without TMA. They pass the product's checks before they are timed. Its peers are:

`dlight`: the fastest of Relax's list of rules, and of `Transpose`, `RMSNorm` and `LowBatchGEMV`. `eager`:
cuBLAS without tf32 or 16-bit partial sums, `_scaled_mm` without fast accumulation, cuDNN in benchmark mode
with its filter laid out beforehand, or `_weight_int4pack_mm` in bfloat16. `compile`: the default mode of
`torch.compile`. `flash` and `cudnn`: `scaled_dot_product_attention`, held to that kernel. `copy`: a copy of
as many bytes. `triton`: this folder's kernels, the fastest of up to 8 tilings, without TMA or split-K.

A peer that rounds more than Tunery allows itself stays in, with a note, unless it is 1% off by the norm. The
ablations `no_swizzle` and `no_async` are made from the first `cuda_mma` hint that allows them.

Three rounds pick the winner, which then meets the other sides for nine interleaved rounds. Where time is
short, the lowest-ranked candidates go first. `results.py` has the file's format, and `python -m
benchmarks.gpu.summary FILE` prints its tables again. The exit status is 0 if every workload has a winner and
none of Tunery's kernels was faulty.
"""
