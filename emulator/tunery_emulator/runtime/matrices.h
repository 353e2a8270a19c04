// ldmatrix and mma.sync, whose register layouts the PTX ISA lays down.
//
// All of them are built from one tile of 8 rows of 16 bytes: lane l holds word l % 4 of row l / 4.
#pragma once

#include "accesses.h"
#include "products.h"
#include "warps.h"

namespace emu {

static Words words_taken(Machine& m) {
  Words words;
  memcpy(&words, m.threads[m.thread].taken_share.words, sizeof words);
  return words;
}

Words load_matrices(const void* row, u32 count, bool transposed, bool all_rows_valid) {
  Machine& m = *current;
  char* address = static_cast<char*>(const_cast<void*>(row));
  Site site = CALLER(m);
  if (m.thread % WARP < 8 * count) {
    check_visible<LOAD>(m, region_in(m, Space::shared, address, "ldmatrix", site), address, 16, site, LDMATRIX);
    memcpy(m.threads[m.thread].given_words, address, 16);
  } else if (all_rows_valid) {
    Region& region = region_in(m, Space::shared, address, "ldmatrix", site);
    if (!fits(region, address - region.base, 16)) fail_access(m, &region, LOAD, 16, address - region.base, site);
  }
  meet_whole_warp(m, site, [&](Thread* lanes) {
    for (u32 lane = 0; lane < WARP; ++lane) {
      for (u32 matrix = 0; matrix < count; ++matrix) {
        const Thread* rows = lanes + 8 * matrix;
        auto down = [&](u32 at) { return u32(u16(rows[at].given_words[lane / 8] >> lane / 4 % 2 * 16)); };
        lanes[lane].taken_share.words[matrix] = transposed ? down(lane % 4 * 2) | down(lane % 4 * 2 + 1) << 16
                                                           : rows[lane / 4].given_words[lane % 4];
      }
    }
  });
  return words_taken(m);
}

Words multiply(Product form, Words a, u32 b_low, u32 b_high, Words c) {
  Machine& m = *current;
  constexpr u32 A = 0, B = 4, C = 6;
  const u32 given[] = {a.x, a.y, a.z, a.w, b_low, b_high, c.x, c.y, c.z, c.w};
  memcpy(m.threads[m.thread].given_words, given, sizeof given);
  meet_whole_warp(m, CALLER(m), [&](Thread* lanes) {
    spend(m, form.m * form.n * form.k / 2);
    u32 per_word = 4 / size_of(form.a), tiles_down = form.m / 8;
    Operands operands;
    for (u32 lane = 0; lane < WARP; ++lane) {
      const u32* words = lanes[lane].given_words;
      for (u32 step = 0; step < form.k / (4 * per_word); ++step) {
        for (u32 i = 0; i < per_word; ++i) {
          u32 k = (step * 4 + lane % 4) * per_word + i;
          operands.b[lane / 4][k] = decode(form.b, words + B + step, i);
          for (u32 tile = 0; tile < tiles_down; ++tile)
            operands.a[tile * 8 + lane / 4][k] = decode(form.a, words + A + step * tiles_down + tile, i);
        }
      }
    }
    auto each_sum = [&](auto use) {
      for (u32 lane = 0; lane < WARP; ++lane)
        for (u32 i = 0; i < 2 * tiles_down; ++i) use(lanes[lane], i, i / 2 * 8 + lane / 4, lane % 4 * 2 + i % 2);
    };
    auto addend = [&](const Thread& lane, u32 i) { return decode(form.c, lane.given_words + C, i); };
    float sums[16][8];
    if (is_float8(form.a)) {
      each_sum([&](Thread& lane, u32 i, u32 row, u32 column) { sums[row][column] = addend(lane, i); });
      operands.add_in_14_bits(sums);
    }
    each_sum([&](Thread& lane, u32 i, u32 row, u32 column) {
      double sum = is_float8(form.a) ? sums[row][column] : operands.dot(row, column, form.k) + addend(lane, i);
      encode(form, lane.taken_share.words, i, sum);
    });
  });
  return words_taken(m);
}

}  // namespace emu
