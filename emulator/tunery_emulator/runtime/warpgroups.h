// wgmma on 8- and 16-bit operands in dynamic shared memory, or with a in registers.
// Each of a warpgroup's four warps sums 16 of the 64 rows.
#pragma once

#include <initializer_list>

#include "accesses.h"
#include "products.h"
#include "swizzle.h"
#include "warps.h"

namespace emu {

constexpr u32 GROUP_ROWS = 64, WARP_ROWS = 16;
// With some to spare, or the lines of an operand would share their sets of the host's cache.
constexpr u32 MOST_COLUMNS = 256 + 16;

struct Descriptor {
  u64 start, leading, stride;
  // Of the swizzle. Without one, a row of a core matrix is one chunk.
  u32 width;

  explicit Descriptor(u64 bits)
      : start(field(bits)), leading(field(bits >> 16)), stride(field(bits >> 32)),
        width(bits >> 62 ? 256 >> (bits >> 62) : CHUNK_BYTES) {}

  static u64 field(u64 bits) { return (bits & 0x3fff) * CHUNK_BYTES; }

  // Of the chunk that begins at this element. `own` counts along m or n. Only 16-bit tiles are transposed.
  u64 offset(u32 own, u32 k, u32 per_chunk, bool transposed) const {
    if (!transposed)
      return swizzled(start + own / 8 * stride + own % 8 * width + k / per_chunk * (width > CHUNK_BYTES ? CHUNK_BYTES : leading), width);
    u64 along_own = width > CHUNK_BYTES ? leading : stride, along_k = width > CHUNK_BYTES ? stride : leading;
    return swizzled(start + (own * 2 >> __builtin_ctz(width)) * along_own + (own * 2 & (width - 1)) + k / 8 * along_k + k % 8 * width, width);
  }
};

// By k, and then along m or n.
using GroupOperand = float[BYTE_DEPTH][MOST_COLUMNS];

// Every pattern of an operand's type, as a float.
static const float* widened(Element type) {
  constexpr u32 FIRST = u32(Element::f16), COUNT = u32(Element::e5m2) + 1 - FIRST;
  static float tables[COUNT][1 << 16];
  __attribute__((unused)) static const bool filled = [] {
    for (u32 number = 0; number < COUNT; ++number) {
      Element own = Element(FIRST + number);
      for (u32 bits = 0; bits < 1u << 8 * size_of(own); ++bits) tables[number][bits] = decode(own, &bits, 0);
    }
    return true;
  }();
  return tables[u32(type) - FIRST];
}

// A descriptor has only 18 bits of address, so it can't tell the emulator's shared arrays apart.
template <class Bits>
static void read_operand(Machine& m, const GroupProduct& form, int side, u64 bits, GroupOperand& values, Site site) {
  constexpr u32 PER_CHUNK = CHUNK_BYTES / sizeof(Bits);
  Region& region = m.regions[dynamic_slot(m)];
  if (!region.bytes || bits >> 49 & 7)
    fail(m, Fault::unsupported, site, format("gives wgmma a base offset, or a tile in static shared memory"),
         format(", which is not emulated"));
  Descriptor descriptor(bits);
  bool transposed = form.transposed[side];
  const float* table = widened(form.types[side]);
  for (u32 own = 0; own < (side ? form.n : GROUP_ROWS); own += transposed ? PER_CHUNK : 1) {
    for (u32 k = 0; k < 2 * PER_CHUNK; k += transposed ? 1 : PER_CHUNK) {
      u64 offset = descriptor.offset(own, k, PER_CHUNK, transposed);
      if (!fits(region, offset, CHUNK_BYTES)) fail_access(m, &region, LOAD, CHUNK_BYTES, offset, site);
      read_by_proxy(m, region, offset, site);
      Bits chunk[PER_CHUNK];
      memcpy(chunk, region.base + offset, CHUNK_BYTES);
      float* first = &values[k][own];
#pragma GCC unroll 8
      for (u32 i = 0; i < PER_CHUNK; ++i) first[transposed ? i : i * MOST_COLUMNS] = table[chunk[i]];
    }
  }
}

// A lane has a word of neighbours of rows `lane / 4` and 8 further, and then the same a chunk further along k.
template <class Bits>
static void read_fragments(const Thread* lanes, Element type, u32 first_row, GroupOperand& values) {
  for (u32 lane = 0; lane < WARP; ++lane) {
    for (u32 word = 0; word < 4; ++word) {
      constexpr u32 PER_WORD = 4 / sizeof(Bits);
      Bits run[PER_WORD];
      memcpy(run, lanes[lane].held[word].first, 4);
      for (u32 i = 0; i < PER_WORD; ++i)
        values[(word / 2 * 4 + lane % 4) * PER_WORD + i][first_row + word % 2 * 8 + lane / 4] = widened(type)[run[i]];
    }
  }
}

// For the running thread. The registers of a need the same fence and wait.
static void take_sums(Machine& m, const SumRun& run, Site site) {
  char* address = reinterpret_cast<char*>(run.first);
  Region* region = region_at(m, address);
  if (!region || region->space != Space::local)
    fail(m, Fault::unsupported, site, format("gives wgmma sums that are in no local array"), format(", which is not emulated"));
  u64 offset = address - region->base - m.seat * region->stride;
  for (u64 end : {offset, offset + 4 * (run.count - 1)})
    if (!fits(*region, end, 4)) fail_access(m, region, STORE, 4, end, site);
  if (!region->sums) region->sums = zeroed<Sum>(m, m.thread_count * region->stride / 4);
  Sum* sums = region->sums + (address - region->base) / 4;
  for (u32 i = 0, fenced = own_warp(m).fenced, clock = m.clock; i < run.count; ++i) {
    if (sums[i].touched >= fenced)
      fail(m, Fault::race, site, deed(*region, STORE, 4, offset + 4 * i),
           format(" by wgmma, with no wgmma.fence since it was last used"), sums[i].site);
    sums[i].started = clock;
    sums[i].site = site;
  }
}

// A warp's rows of the product, from `first_row` on. Each element is summed in the order of k.
VECTORISED static void multiply_rows(const GroupOperand& left, u32 first_row, const GroupOperand& right, u32 n,
                                     u32 depth, double sign, double (*product)[MOST_COLUMNS]) {
  typedef double Doubles __attribute__((vector_size(32), aligned(8)));
  double rows[WARP_ROWS][BYTE_DEPTH], columns[BYTE_DEPTH][8];
  for (u32 row = 0; row < WARP_ROWS; ++row)
    for (u32 k = 0; k < depth; ++k) rows[row][k] = sign * left[k][first_row + row];
  for (u32 column = 0; column < n; column += 8) {
    for (u32 k = 0; k < depth; ++k)
      for (u32 i = 0; i < 8; ++i) columns[k][i] = right[k][column + i];
    for (u32 row = 0; row < WARP_ROWS; row += 4) {
      Doubles sums[8] = {};
      for (u32 k = 0; k < depth; ++k) {
#pragma GCC unroll 8
        for (u32 i = 0; i < 8; ++i) sums[i] += rows[row + i / 2][k] * reinterpret_cast<Doubles*>(columns[k])[i % 2];
      }
#pragma GCC unroll 8
      for (u32 i = 0; i < 8; ++i) reinterpret_cast<Doubles*>(product[row + i / 2] + column)[i % 2] = sums[i];
    }
  }
}

VECTORISED static void add_terms(float* sums, const double* terms, u64 count, bool adds) {
  for (u64 i = 0; i < count; ++i) sums[i] = adds ? terms[i] + sums[i] : terms[i];
}

// They wrap around.
static void add_integers(float* sums, const double* terms, u64 count, bool adds) {
  for (u64 i = 0; i < count; ++i) {
    u32 sum = 0;
    if (adds) memcpy(&sum, sums + i, 4);
    sum += u32(int(terms[i]));
    memcpy(sums + i, &sum, 4);
  }
}

static void add_exact_product(Thread* lanes, const GroupProduct& form, const GroupOperand& left, u32 first_row,
                              const GroupOperand& right) {
  double product[WARP_ROWS][MOST_COLUMNS];
  u32 size = size_of(form.types[0]);
  multiply_rows(left, first_row, right, form.n, BYTE_DEPTH / size, form.signs[0] * form.signs[1], product);
  for (u32 lane = 0; lane < WARP; ++lane) {
    const double* own = &product[lane / 4][lane % 4 * 2];
    double terms[MOST_COLUMNS / 2];
    for (u32 i = 0; i < form.n / 4; ++i) memcpy(terms + 2 * i, own + i % 2 * 8 * MOST_COLUMNS + i / 2 * 8, 16);
    const SumRun* run = lanes[lane].sums;
    for (u32 i = 0; i < form.n / 2; i += run++->count)
      size == 1 ? add_integers(run->first, terms + i, run->count, form.adds) : add_terms(run->first, terms + i, run->count, form.adds);
  }
}

static void add_short_product(Thread* lanes, const GroupProduct& form, const GroupOperand& left, u32 first_row,
                              const GroupOperand& right) {
  float sums[WARP_ROWS][MOST_COLUMNS];
  auto each_sum = [&](auto use) {
    for (u32 lane = 0; lane < WARP; ++lane) {
      const SumRun* run = lanes[lane].sums;
      for (u32 i = 0; i < form.n / 2; ++run)
        for (u32 at = 0; at < run->count; ++at, ++i)
          use(run->first[at], sums[i / 2 % 2 * 8 + lane / 4][i / 4 * 8 + lane % 4 * 2 + i % 2]);
    }
  };
  each_sum([&](float& held, float& sum) { sum = form.adds ? held : 0; });
  for (u32 row = 0; row < WARP_ROWS; ++row) {
    float line[BYTE_DEPTH];
    for (u32 k = 0; k < BYTE_DEPTH; ++k) line[k] = form.signs[0] * form.signs[1] * left[k][first_row + row];
    for (u32 column = 0; column < form.n; column += 8) add_short_sums(line, right[0] + column, MOST_COLUMNS, sums[row] + column);
  }
  each_sum([](float& held, float& sum) { held = sum; });
}

void start_product(GroupProduct form, u64 a, u64 b, const SumRun* sums, const SumRun* held) {
  Machine& m = *current;
  Site site = CALLER(m);
  u32 number = m.thread / WARP;
  if ((number - number % GROUP_WARPS + GROUP_WARPS) * WARP > m.thread_count)
    fail(m, Fault::divergent_barrier, site, format("runs wgmma"), format(" in a warpgroup of fewer than 128 threads"));
  for (u32 i = 0, taken = 0; taken < form.n / 2; taken += sums[i++].count) take_sums(m, sums[i], site);
  for (u32 i = 0; held && i < 4; ++i) take_sums(m, held[i], site);
  Thread& thread = m.threads[m.thread];
  thread.sums = sums;
  thread.held = held;
  thread.given = a;
  thread.source = b;
  meet_whole_warp(m, site, [&](Thread* lanes) {
    for (u32 lane = 0; lane < WARP; ++lane) {
      if (lanes[lane].given != a || lanes[lane].source != b)
        fail(m, Fault::divergent_barrier, site, format("gives wgmma other descriptors"), format(" than lane %u", lane));
    }
    Warp& warp = own_warp(m);
    for (u64 part : {u64(site), a, b}) warp.digest = (warp.digest + part) * 0x9e3779b97f4a7c15ull + 1;
    warp.last_product = site;
    ++m.clock;
    spend(m, BYTE_DEPTH / size_of(form.types[0]) * (GROUP_ROWS + form.n));
    GroupOperand left, right;
    u32 first_row = number % GROUP_WARPS * WARP_ROWS;
    auto read = [&](auto element) {
      using Bits = decltype(element);
      if (held) read_fragments<Bits>(lanes, form.types[0], first_row, left);
      else read_operand<Bits>(m, form, 0, a, left, site);
      read_operand<Bits>(m, form, 1, b, right, site);
    };
    size_of(form.types[0]) == 1 ? read(u8()) : read(u16());
    (is_float8(form.types[0]) ? add_short_product : add_exact_product)(lanes, form, left, first_row, right);
  });
}

void fence_sums() {
  Machine& m = *current;
  meet_whole_warp(m, CALLER(m), [&](Thread*) { own_warp(m).fenced = ++m.clock; });
}

void commit_products() {
  Machine& m = *current;
  meet_whole_warp(m, CALLER(m), [&](Thread*) {
    Warp& warp = own_warp(m);
    make_room(m, warp.groups, warp.group_capacity, warp.group_count);
    warp.groups[warp.group_count++] = {++m.clock, 0};
  });
}

void wait_for_products(u32 groups_left) {
  Machine& m = *current;
  meet_whole_warp(m, CALLER(m), [&](Thread*) {
    Warp& warp = own_warp(m);
    while (warp.group_count - warp.groups_finished > groups_left) warp.groups[warp.groups_finished++].finished = ++m.clock;
  });
}

}  // namespace emu
