// Vectors of 32-bit lanes. Arithmetic is the compiler's; only what it cannot express is written per instruction set.
#pragma once

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 64")

#if defined(ISA_avx512)
constexpr int LANES = 16;
#elif defined(ISA_avx2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using F = float __attribute__((vector_size(4 * LANES)));
using I = int32_t __attribute__((vector_size(4 * LANES)));
using U = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr uint32_t EACH_BYTE = 0x01010101;

struct Words {
    U at[4];
};

template <class V> INLINE V load(const void* from) {
    V v;
    memcpy(&v, from, sizeof v);
    return v;
}

template <class V> INLINE void store(void* to, V v) { memcpy(to, &v, sizeof v); }

INLINE F splat(float x) { return x - F{}; }
INLINE F to_float(I v) { return __builtin_convertvector(v, F); }

// Each of these headers defines:
//   transposed(p, stride)  lane r holds the 16 bytes at p + r * stride, as four words
//   from_half(U)           the low half of each lane, a float16
//   load_halves, store_halves, to_half: float16 in memory
//   load_codes             signed bytes as floats
//   look_up(table, U)      each byte, below 16, replaced from the table
//   gather(table, U*, n)   replaces each word from the table
//   repeat_byte(U, i)      each word filled with its byte i
//   fma, max, any, sum_of, max_of, store_bytes
//   dot4(partial, w, x)    adds the four byte products of each lane to a partial sum, which `widen` makes an int32
//   WIDE_SUMS              whether partial sums are int32 already, and codes must be unsigned; else two int16
#if defined(ISA_avx512)
#include "avx512.h"
#elif defined(ISA_avx2)
#include "avx2.h"
#else
#include "portable.h"
#endif

template <class T> INLINE constexpr T lesser(T a, T b) { return a < b ? a : b; }

INLINE I lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<I>(numbers);
}

// The first `count` lanes only; the others read as 0.
template <class V> INLINE V load(const void* from, int count) {
    V v{};
    memcpy(&v, from, 4 * count);
    return v;
}

INLINE void store(float* to, F v, int count) { memcpy(to, &v, 4 * count); }

// Calls body(start, lanes) over `count` items.
INLINE void for_vectors(int count, auto body) {
    int start = 0;
    for (; start + LANES <= count; start += LANES) body(start, LANES);
    if (start < count) body(start, count - start);
}

// Calls body.operator()<N>() with N = count, which is 1 to MOST.
template <int MOST> INLINE void with_constant(int count, auto body) {
    if (count == MOST) body.template operator()<MOST>();
    else if constexpr (MOST > 1) with_constant<MOST - 1>(count, body);
}

// Adding this rounds to an integer, which then stands in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// For x <= 0. Exactly 1 at 0, and 0 where the result would be subnormal.
INLINE F exp(F x) {
    F shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
    F rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));
    constexpr float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
    F series = splat(1.f / 720);
    UNROLL for (float term : terms) series = fma(series, rest, splat(term));
    return x < -86.f ? F{} : F(U(series) + (U(shifted) << 23));
}
