// The arithmetic of a tensor core: D = A x B + C, summed in double and rounded once.
// Only the products of 8-bit floats are summed as the cards are reported to, in 14 bits.
#pragma once

#include <math.h>
#include <string.h>

#include "numbers.h"

#ifdef __x86_64__
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

namespace emu {

constexpr u32 BYTE_DEPTH = 32, SHORT_FRACTION_BITS = 13;

static bool is_float8(Element type) { return type == Element::e4m3 || type == Element::e5m2; }

static u32 size_of(Element type) {
  return type == Element::f32 || type == Element::s32 ? 4 : type == Element::f16 || type == Element::bf16 ? 2 : 1;
}

// It has no infinity, and one NaN of each sign.
static double decode_e4m3(u8 bits) {
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  double magnitude = (bits & 0x7f) == 0x7f ? NAN : exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
  return bits & 0x80 ? -magnitude : magnitude;
}

static double decode(Element type, const void* elements, u32 index) {
  const u8* at = static_cast<const u8*>(elements) + index * size_of(type);
  auto read = [&](auto value) { return memcpy(&value, at, sizeof value), value; };
  switch (type) {
    case Element::f32:
      return read(float());
    case Element::s32:
      return read(int());
    case Element::f16:
      return widen(5, read(u16()));
    case Element::bf16:
      return widen(8, read(u16()));
    case Element::e5m2:
      return widen(5, *at << 8);
    case Element::e4m3:
      return decode_e4m3(*at);
    case Element::s8:
      return static_cast<signed char>(*at);
    default:
      return *at;
  }
}

static void encode(const Product& form, void* elements, u32 index, double sum) {
  auto write = [&](auto value) { memcpy(static_cast<char*>(elements) + index * sizeof value, &value, sizeof value); };
  if (form.d == Element::f32) write(float(sum));
  else if (form.d == Element::f16) write(narrow(5, sum));
  else write(u32(form.saturate ? truncate(sum, 4, true, true) : i64(sum)));
}

// One instruction's products of 8-bit floats, for eight neighbours in a row. `b` has its rows `pitch` apart.
// The terms, the old sum among them, lose all below the 14 bits of the largest. The new sum keeps 14 of its own.
VECTORISED static void add_short_sums(const float* a, const float* b, u32 pitch, float* sums) {
  typedef float Floats __attribute__((vector_size(32), aligned(4)));
  typedef int Ints __attribute__((vector_size(32)));
  constexpr int EXPONENT = 0x7f800000, ONE = 0x3f800000, LEAST = 32 << 23;
  Floats terms[BYTE_DEPTH + 1], plain = {};
  Ints top = Ints{} + LEAST, total = {};
  for (u32 k = 0; k < BYTE_DEPTH; ++k) terms[k] = a[k] * *reinterpret_cast<const Floats*>(b + k * pitch);
  terms[BYTE_DEPTH] = *reinterpret_cast<Floats*>(sums);
  for (const Floats& term : terms) {
    Ints exponent = Ints(term) & EXPONENT;
    top = exponent > top ? exponent : top;
    plain += term;
  }
  Ints finite = top != EXPONENT, step = top - int(SHORT_FRACTION_BITS << 23);
  Floats inverse = Floats(2 * ONE - step);
  for (const Floats& term : terms) total += __builtin_convertvector(Floats(Ints(term * inverse) & finite), Ints);
  Ints cut = Ints(__builtin_convertvector(total, Floats) * Floats(step)) & -(1 << (23 - SHORT_FRACTION_BITS));
  *reinterpret_cast<Floats*>(sums) = Floats(finite ? cut : Ints(plain));
}

// B is held by columns.
struct Operands {
  double a[32][32], b[32][32];

  double dot(u32 row, u32 column, u32 depth) const {
    double sum = 0;
    for (u32 k = 0; k < depth; ++k) sum += a[row][k] * b[column][k];
    return sum;
  }

  // Adds the product to the 16 by 8 `sums`.
  void add_in_14_bits(float (*sums)[8]) const {
    float line[BYTE_DEPTH], by_rows[BYTE_DEPTH][8];
    for (u32 i = 0; i < BYTE_DEPTH * 8; ++i) by_rows[i / 8][i % 8] = b[i % 8][i / 8];
    for (u32 row = 0; row < 16; ++row) {
      for (u32 k = 0; k < BYTE_DEPTH; ++k) line[k] = a[row][k];
      add_short_sums(line, by_rows[0], 8, sums[row]);
    }
  }
};

}  // namespace emu
