// Any little-endian CPU: the compiler maps these to SSE2, NEON or scalar code. vectors.h says what they do.
#pragma once

constexpr bool WIDE_SUMS = false;

INLINE Words transposed(const uint8_t* p, size_t stride) {
    U a = load<U>(p), b = load<U>(p + stride), c = load<U>(p + 2 * stride), d = load<U>(p + 3 * stride);
    Words words;
    UNROLL for (int i = 0; i < 4; i++) words.at[i] = U{a[i], b[i], c[i], d[i]};
    return words;
}

INLINE F from_half(U v) {
    I size = I(v & 0x7FFF);
    I normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23));
    return F(U(size < 0x400 ? I(to_float(size) * 0x1p-24f) : normal) | (v & 0x8000) << 16);
}

INLINE F load_halves(const uint16_t* p) { return from_half(U{p[0], p[1], p[2], p[3]}); }

INLINE uint16_t to_half(float x) {
    uint32_t bits = load<uint32_t>(&x), size = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
    if (size >= 143u << 23) return sign | (x == x ? 0x7C00 : 0x7E00);
    if (size >= 113u << 23) return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    float aligned = __builtin_fabsf(x) + 0.5f;  // its last place is worth the smallest float16
    return sign | (load<uint32_t>(&aligned) & 0x7FF);
}

// Not inlined, since thousands of copies would take minutes to compile.
[[gnu::noinline]] U look_up(const int8_t* table, U v) {
    uint8_t bytes[sizeof v];
    store(bytes, v);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<U>(bytes);
}

[[gnu::noinline]] void gather(const uint32_t* table, U* words, int count) {
    for (U* v = words; v < words + count; v++) *v = U{table[(*v)[0]], table[(*v)[1]], table[(*v)[2]], table[(*v)[3]]};
}

INLINE U repeat_byte(U v, int i) { return (v >> 8 * i & 0xFF) * EACH_BYTE; }

INLINE F fma(F a, F b, F c) { return a * b + c; }
INLINE F max(F a, F b) { return a > b ? a : b; }
INLINE bool any(I mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE float sum_of(F v) { return (v[0] + v[2]) + (v[1] + v[3]); }

INLINE float max_of(F v) {
    v = max(v, F{v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE void store_bytes(int8_t* to, I v) {
    for (int i = 0; i < LANES; i++) to[i] = v[i];
}

template <bool> INLINE I dot4(I partial, U codes, I inputs) {
    using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
    Shorts w = Shorts(codes), x = Shorts(inputs);
    return I(Shorts(partial) + (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8));
}

INLINE I widen(I partial) { return (partial << 16 >> 16) + (partial >> 16); }

INLINE void store_halves(uint16_t* p, F v) {
    for (int i = 0; i < LANES; i++) p[i] = to_half(v[i]);
}

INLINE F load_codes(const int8_t* p) { return to_float(I{p[0], p[1], p[2], p[3]}); }
