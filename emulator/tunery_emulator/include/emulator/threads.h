// A thread's place in its block: barriers, votes, shuffles and shared addresses.
#pragma once

constexpr int warpSize = 32;

namespace emu {
EMU_INLINE uint3 coordinates(Index index) {
  return {coordinate(index, 0), coordinate(index, 1), coordinate(index, 2)};
}

// A kernel never returns, so a stray write to its own stack can't send the host anywhere.
struct Exit {
  EMU_INLINE ~Exit() { exit_thread(); }
};
}  // namespace emu

EMU_INLINE void __trap() { emu::stop_kernel("a trap"); }
EMU_INLINE void __assertfail(const char* why, const char*, unsigned, const char*, size_t) { emu::stop_kernel(why); }

EMU_INLINE size_t __cvta_generic_to_shared(const void* pointer) { return emu::shared_address(pointer); }

EMU_INLINE void __syncthreads() { emu::barrier(emu::Tally::none, 0); }
EMU_INLINE int __syncthreads_count(int predicate) { return emu::barrier(emu::Tally::count, predicate); }
EMU_INLINE int __syncthreads_and(int predicate) { return emu::barrier(emu::Tally::all, predicate); }
EMU_INLINE int __syncthreads_or(int predicate) { return emu::barrier(emu::Tally::any, predicate); }
EMU_INLINE void __syncwarp(unsigned mask = ~0u) { emu::sync_warp(mask); }

EMU_INLINE unsigned __activemask() { return emu::active_mask(); }
EMU_INLINE unsigned __ballot_sync(unsigned mask, int predicate) { return emu::ballot(mask, predicate); }
EMU_INLINE int __any_sync(unsigned mask, int predicate) { return emu::ballot(mask, predicate) != 0; }
EMU_INLINE int __all_sync(unsigned mask, int predicate) { return emu::ballot(mask, !predicate) == 0; }

// Integers narrower than int are promoted, as CUDA's overloads would have it.
#define EMU_SHUFFLE(name, kind)                                                                      \
  template <class T>                                                                                 \
  EMU_INLINE auto name(unsigned mask, T value, int lane, int width = warpSize) {                     \
    using Moved = decltype(+value);                                                                  \
    return emu::from_bits<Moved>(emu::shuffle(emu::Shuffle::kind, mask, emu::to_bits<Moved>(value), lane, width)); \
  }

EMU_SHUFFLE(__shfl_sync, index)
EMU_SHUFFLE(__shfl_up_sync, up)
EMU_SHUFFLE(__shfl_down_sync, down)
EMU_SHUFFLE(__shfl_xor_sync, butterfly)
