// CUDA's 8-bit floats can be moved and multiplied, but not converted. Tunery's own kernels convert bytes.
#pragma once

#define EMU_FP8(format)                                 \
  struct __nv_fp8_##format { unsigned char __x; };      \
  struct __nv_fp8x2_##format { unsigned short __x; };   \
  struct __nv_fp8x4_##format { unsigned int __x; };

EMU_FP8(e4m3)
EMU_FP8(e5m2)
EMU_FP8(e8m0)
