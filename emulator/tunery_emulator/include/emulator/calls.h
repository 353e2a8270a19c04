// What a compiled kernel may ask of the runtime.
#pragma once

namespace emu {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum class Index { thread, block, block_size, grid_size };
enum class Shuffle { index, up, down, butterfly };
enum class Tally { none, count, all, any };
enum class Element : u8 { unknown, f32, s32, f16, bf16, s8, u8, e4m3, e5m2 };

// Up to four registers.
struct Words {
  u32 x, y, z, w;
};

// What one lane holds of a WMMA fragment.
struct alignas(16) Share {
  static constexpr u32 SET = 0x5e7;
  u32 words[8];
  u32 state;
};

struct Tile {
  Element type;
  u8 rows, columns;
  bool by_columns, accumulator;
};

struct Product {
  u8 m, n, k;
  Element a, b, c, d;
  bool saturate;
};

// A wgmma. A transposed operand runs along m or n, and not along k.
struct GroupProduct {
  u32 n;
  Element types[2];
  bool adds;
  int signs[2];
  bool transposed[2];
};

// Sums of a wgmma that follow each other in one array. Integers are passed as floats too.
struct SumRun {
  float* first;
  u64 count;
};

// As machine.py lays it out. The fastest axis is first.
struct TensorMap {
  char* base;
  u64 extents[5], strides[5];
  u32 box[5], rank, itemsize, swizzle_bytes;
};

#pragma GCC visibility push(default)
u32 coordinate(Index index, int axis);
void exit_thread();
void stop_kernel(const char* why);

// Arrays are numbered by their declarations in the source.
void* local_array(int number, const char* name, u64 bytes, const void* contents);
void* shared_array(int number, const char* name, u64 bytes);
void* dynamic_shared_array(const char* name);

// PTX addresses shared memory with 32 bits.
u32 shared_address(const void* pointer);
void* shared_pointer(u64 address);

int barrier(Tally tally, int predicate);
void sync_warp(u32 mask);
u32 active_mask();
u32 ballot(u32 mask, int predicate);
u64 shuffle(Shuffle kind, u32 mask, u64 bits, int lane, int width);

Words load_matrices(const void* row, u32 count, bool transposed, bool all_rows_valid);
Words multiply(Product form, Words a, u32 b_low, u32 b_high, Words c);

Share fill_fragment(Element type, u32 bits);
Share load_fragment(Tile tile, const void* start, u32 stride);
void store_fragment(Tile tile, void* start, u32 stride, const Share& share);
Share multiply_fragments(Product form, const Share& a, const Share& b, const Share& c);

// The two halves of a cp.async. What is not fetched is zero.
Words fetch(const void* source, u32 bytes, u32 source_bytes);
void start_copy(void* target, u32 bytes, Words words);
void commit_copies();
void wait_for_copies(u32 groups_left);

void fence_sums();
// If a is in registers, `held` has those four.
void start_product(GroupProduct form, u64 a, u64 b, const SumRun* sums, const SumRun* held);
void commit_products();
void wait_for_products(u32 groups_left);
void fence_proxy();

void init_mbarrier(void* address, u32 arrivals);
void arrive_at_mbarrier(void* address, u32 arrivals, u32 expected_bytes);
void wait_for_mbarrier(void* address, u32 parity);
void copy_box(void* target, const TensorMap* map, const int* corner, u32 rank, void* mbarrier);

// In a survey, what stands for a store to global memory.
void claim(const volatile void* address, u64 bytes);

// A thread keeps the processor between these two, which makes the update atomic.
u64 atomic_read(const volatile void* address, int bytes);
void atomic_write(volatile void* address, int bytes, u64 bits);

// The 16-bit formats are told apart by their number of exponent bits.
float widen(int exponent_bits, u16 bits);
u16 narrow(int exponent_bits, double value);
u16 narrow_integer(int exponent_bits, u64 magnitude, bool negative);
u16 narrow_fma(int exponent_bits, u16 a, u16 b, u16 c);

u64 truncate(double value, int bytes, bool is_signed, bool from_double);
double larger(double a, double b);
double smaller(double a, double b);
int count_ones(u64 bits);
#pragma GCC visibility pop
}  // namespace emu
