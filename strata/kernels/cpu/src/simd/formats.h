// The weight types. `unpack` reads one block from each of LANES rows, and passes on its groups in order.
#pragma once

struct Blocks {
    const uint8_t* first;
    size_t stride;

    INLINE Words words(int offset) const { return transposed(first + offset, stride); }
};

// `count` bits of each byte, from bit `from`, moved to bit `to`.
INLINE U bits(U v, int from, int count, int to = 0) {
    return (from > to ? v >> (from - to) : v << (to - from)) & EACH_BYTE * (((1 << count) - 1) << to);
}

// The same for each word.
INLINE U field(U v, int from, int count, int to = 0) {
    return (from > to ? v >> (from - to) : v << (to - from)) & ((1 << count) - 1) << to;
}

INLINE U byte(U v, int i) { return field(v, 8 * i, 8); }
INLINE F unsigned_byte(U v, int i) { return to_float(I(byte(v, i))); }
INLINE F signed_byte(U v, int i) { return to_float(I(v << (24 - 8 * i)) >> 24); }

// 16 bytes whose low nibbles come first.
template <class Group> INLINE Group nibbles(Words packed, F scale, F bias) {
    Group group{{}, scale, bias};
    UNROLL for (int i = 0; i < 8; i++) group.words[i] = bits(packed.at[i % 4], i / 4 * 4, 4);
    return group;
}

INLINE Codes<32, 31> with_fifth_bits(Codes<32, 31> group, U fifth) {
    UNROLL for (int i = 0; i < 8; i++) {
        U four = fifth >> 4 * i & 15, spread = four << 4 | four << 11;
        group.words[i] |= (spread | spread << 14) & 0x10 * EACH_BYTE;
    }
    return group;
}

INLINE Codes<32, SIGNED> non_linear(Words packed, F scale) {
    static constexpr int8_t levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    auto group = nibbles<Codes<32, SIGNED>>(packed, scale, F{});
    UNROLL for (U& word : group.words) word = look_up(levels, word);
    return group;
}

template <int TYPE_, int BLOCK_, int BYTES_, class Group_> struct Layout {
    static constexpr int TYPE = TYPE_, BLOCK = BLOCK_, BYTES = BYTES_;
    using Group = Group_;
};

struct F32 : Layout<0, 32, 128, Floats> {
    INLINE static void unpack(Blocks b, auto emit) {
        UNROLL for (int g = 0; g < 2; g++) {
            Group group;
            UNROLL for (int i = 0; i < 16; i++) group.values[i] = F(b.words(64 * g + i / 4 * 16).at[i % 4]);
            emit(g, group);
        }
    }
};

template <int TYPE, bool BRAIN> struct Float16 : Layout<TYPE, 32, 64, Floats> {
    INLINE static void unpack(Blocks b, auto emit) {
        UNROLL for (int g = 0; g < 2; g++) {
            Words packed[] = {b.words(32 * g), b.words(32 * g + 16)};
            Floats group;
            UNROLL for (int i = 0; i < 8; i++) {
                U pair = packed[i / 4].at[i % 4];
                group.values[2 * i] = BRAIN ? F(pair << 16) : from_half(pair);
                group.values[2 * i + 1] = BRAIN ? F(pair & 0xFFFF0000) : from_half(pair >> 16);
            }
            emit(g, group);
        }
    }
};
using F16 = Float16<1, false>;
using BF16 = Float16<30, true>;

struct Q4_0 : Layout<2, 32, 18, Codes<32, 15>> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]);
        emit(0, nibbles<Group>(b.words(2), d, d * -8.f));
    }
};

struct Q4_1 : Layout<3, 32, 20, Codes<32, 15>> {
    INLINE static void unpack(Blocks b, auto emit) {
        U head = b.words(0).at[0];
        emit(0, nibbles<Group>(b.words(4), from_half(head), from_half(head >> 16)));
    }
};

struct Q5_0 : Layout<6, 32, 22, Codes<32, 31>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words head = b.words(0);
        F d = from_half(head.at[0]);
        emit(0, with_fifth_bits(nibbles<Group>(b.words(6), d, d * -16.f), head.at[0] >> 16 | head.at[1] << 16));
    }
};

struct Q5_1 : Layout<7, 32, 24, Codes<32, 31>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words head = b.words(0);
        F d = from_half(head.at[0]), min = from_half(head.at[0] >> 16);
        emit(0, with_fifth_bits(nibbles<Group>(b.words(8), d, min), head.at[1]));
    }
};

struct Q8_0 : Layout<8, 32, 34, Codes<32, SIGNED>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words codes[] = {b.words(2), b.words(18)};
        Group group{{}, from_half(b.words(0).at[0]), {}};
        UNROLL for (int i = 0; i < 8; i++) group.words[i] = codes[i / 4].at[i % 4];
        emit(0, group);
    }
};

// Two float16, eight 6-bit scales and minimums, the fifth bits if any, and the nibbles.
template <int TYPE, bool FIFTH> struct KQuant : Layout<TYPE, 256, FIFTH ? 176 : 144, Codes<32, FIFTH ? 31 : 15>> {
    INLINE static void unpack(Blocks b, auto emit) {
        constexpr int NIBBLES = FIFTH ? 48 : 16;
        Words head = b.words(0), fifth[] = {b.words(16), b.words(32)};
        F d = from_half(head.at[0]), min = -from_half(head.at[0] >> 16);
        U scales[] = {bits(head.at[1], 0, 6), bits(head.at[3], 0, 4) | bits(head.at[1], 6, 2, 4)};
        U mins[] = {bits(head.at[2], 0, 6), bits(head.at[3], 4, 4) | bits(head.at[2], 6, 2, 4)};
        UNROLL for (int pair = 0; pair < 4; pair++) {
            Words low[] = {b.words(NIBBLES + 32 * pair), b.words(NIBBLES + 32 * pair + 16)};
            UNROLL for (int g = 2 * pair; g < 2 * pair + 2; g++) {
                typename KQuant::Group group;
                group.scale = d * unsigned_byte(scales[g / 4], g % 4);
                group.bias = min * unsigned_byte(mins[g / 4], g % 4);
                UNROLL for (int i = 0; i < 8; i++) {
                    group.words[i] = bits(low[i / 4].at[i % 4], g % 2 * 4, 4);
                    if (FIFTH) group.words[i] |= bits(fifth[i / 4].at[i % 4], g, 1, 4);
                }
                emit(g, group);
            }
        }
    }
};
using Q4_K = KQuant<12, false>;
using Q5_K = KQuant<13, true>;

struct Q6_K : Layout<14, 256, 210, Codes<16, 63>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words scales = b.words(192);
        F d = from_half(b.words(194).at[3] >> 16);
        UNROLL for (int half = 0; half < 2; half++) {
            Words low[4], high[] = {b.words(128 + 32 * half), b.words(144 + 32 * half)};
            UNROLL for (int g = 0; g < 8; g++) {
                if (g < 4) low[g] = b.words(64 * half + 16 * g);
                F scale = d * signed_byte(scales.at[2 * half + g / 4], g % 4);
                Group group{{}, scale, scale * -32.f};
                UNROLL for (int i = 0; i < 4; i++)
                    group.words[i] = bits(low[g % 4].at[i], g / 4 * 4, 4) | bits(high[g % 2].at[i], g / 2 * 2, 2, 4);
                emit(8 * half + g, group);
            }
        }
    }
};

struct IQ4_NL : Layout<20, 32, 18, Codes<32, SIGNED>> {
    INLINE static void unpack(Blocks b, auto emit) { emit(0, non_linear(b.words(2), from_half(b.words(0).at[0]))); }
};

struct IQ4_XS : Layout<23, 256, 136, Codes<32, SIGNED>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words head = b.words(0);
        F d = from_half(head.at[0]);
        UNROLL for (int g = 0; g < 8; g++) {
            I scale = I((head.at[1] >> 4 * g & 15) | (head.at[0] >> (16 + 2 * g) & 3) << 4) - 32;
            emit(g, non_linear(b.words(8 + 16 * g), d * to_float(scale)));
        }
    }
};

// Twice the 4-bit floats, plus 12.
INLINE U fp4(U nibbles) {
    static constexpr int8_t levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(levels, nibbles);
}

struct MXFP4 : Layout<39, 32, 17, Codes<32, 24>> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = F(field(b.words(0).at[0], 0, 8, 23));
        auto group = nibbles<Group>(b.words(1), d * 0.5f, d * -6.f);
        UNROLL for (U& word : group.words) word = fp4(word);
        emit(0, group);
    }
};

struct NVFP4 : Layout<40, 64, 36, Codes<16, 24>> {
    INLINE static void unpack(Blocks b, auto emit) {
        U scales = b.words(0).at[0];
        Words packed[] = {b.words(4), b.words(20)};
        UNROLL for (int g = 0; g < 4; g++) {
            // As the middle of a float16, an 8-bit float is 256 times too small. Its NaN reads as 0.
            F d = from_half(field(scales, 8 * g, 7, 7) & U(byte(scales, g) != 0x7F)) * 128.f;
            Group group{{}, d, d * -12.f};
            UNROLL for (int i = 0; i < 4; i++)
                group.words[i] = fp4(bits(packed[g / 2].at[g % 2 * 2 + i % 2], i / 2 * 4, 4));
            emit(g, group);
        }
    }
};

// Exchanges the bits of `mask` with those `distance` above them.
INLINE U swap_bits(U v, uint32_t mask, int distance) {
    U differing = (v ^ v >> distance) & mask;
    return v ^ differing ^ differing << distance;
}

struct Q2_0 : Layout<42, 64, 18, Codes<32, 3>> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]);
        Words codes = b.words(2);
        // A byte holds four neighbours. This transposes the 4 by 4 codes of a word.
        UNROLL for (U& word : codes.at) word = swap_bits(swap_bits(word, 0x00CC00CC, 6), 0x0000F0F0, 12);
        UNROLL for (int g = 0; g < 2; g++) {
            Group group{{}, d, -d};
            UNROLL for (int i = 0; i < 8; i++) group.words[i] = bits(codes.at[2 * g + i / 4], i % 4 * 2, 2);
            emit(g, group);
        }
    }
};

struct Q2_K : Layout<10, 256, 84, Codes<16, 3>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words scales = b.words(0), codes[2];
        U factors = b.words(68).at[3];
        F d = from_half(factors), min = -from_half(factors >> 16);
        UNROLL for (int g = 0; g < 16; g++) {
            if (g % 8 < 2) codes[g % 2] = b.words(16 + g / 8 * 32 + g % 2 * 16);
            auto nibble = [&](int i) INLINED { return to_float(I(field(scales.at[g / 4], g % 4 * 8 + 4 * i, 4))); };
            Group group{{}, d * nibble(0), min * nibble(1)};
            UNROLL for (int i = 0; i < 4; i++) group.words[i] = bits(codes[g % 2].at[i], g & 6, 2);
            emit(g, group);
        }
    }
};

struct Q3_K : Layout<11, 256, 110, Codes<16, 7>> {
    INLINE static void unpack(Blocks b, auto emit) {
        Words third[] = {b.words(0), b.words(16)}, tail = b.words(94), low[2];
        F d = from_half(tail.at[3] >> 16);
        auto packed = [&](int i) INLINED { return tail.at[i] >> 16 | tail.at[i + 1] << 16; };
        UNROLL for (int g = 0; g < 16; g++) {
            if (g % 8 < 2) low[g % 2] = b.words(32 + g / 8 * 32 + g % 2 * 16);
            U scales = bits(packed(g / 4 % 2), g / 8 * 4, 4) | bits(packed(2), g / 4 * 2, 2, 4);
            F scale = fma(unsigned_byte(scales, g % 4), d, d * -32.f);
            Group group{{}, scale, scale * -4.f};
            UNROLL for (int i = 0; i < 4; i++)
                group.words[i] = bits(low[g % 2].at[i], g & 6, 2) | bits(third[g % 2].at[i], g / 2, 1, 2);
            emit(g, group);
        }
    }
};
