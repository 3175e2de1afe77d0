// The types whose blocks hold entries of a codebook, and flips: see codebooks.py.
//
// An octet is eight weights in a word, the first four in its low nibbles. A nibble is a level, plus 8 if flipped.
#pragma once

constexpr uint32_t FLIPS = 0x88888888;

// The bits of byte i, as the flips of an octet.
INLINE U flips(U signs, int i) { return ((repeat_byte(signs, i) & 0x88442211) + 0x77777777) & FLIPS; }

// Each byte holds seven signs. The eighth makes the number of flips even.
INLINE U with_parity(U signs) {
    U odd = signs ^ signs << 4;
    odd ^= odd << 2 & 0xC0 * EACH_BYTE;
    return signs | ((odd ^ odd << 1) & 0x80 * EACH_BYTE);
}

// Four times seven bits, side by side.
INLINE U packed_signs(U v) {
    v = (v & 0x3FFF) | (v << 2 & 0x3FFF0000);
    return with_parity(v + (v & 0x3F803F80));
}

// Consecutive words of a block, as an array of fields.
template <int BYTES> struct Fields {
    U at[BYTES / 4];

    INLINE Fields(Blocks b, int offset) {
        UNROLL for (int i = 0; i < BYTES / 4; i++) at[i] = b.words(offset + i / 4 * 16).at[i % 4];
    }

    INLINE U bits(int from, int count, int to = 0) const { return field(at[from / 32], from % 32, count, to); }
    INLINE U flips_if(int bit) const { return U(I(at[bit / 32] << (31 - bit % 32)) >> 31) & FLIPS; }
    INLINE F odd(int from, int count) const { return to_float(I(bits(from, count, 1) | 1)); }  // 2 * bits + 1
};

// PEAK is the highest level, which the codebook adds to all of them. A block has ENTRIES entries.
template <int TYPE, int BYTES, int N, int PEAK, int ENTRIES = 32>
struct Coded : Layout<TYPE, 256, BYTES, Codes<N, 2 * PEAK>> {
    // Takes functions of an index: the number of an entry, the flips of an octet and the scale of a group.
    INLINE static void decode(auto emit, auto number, auto flipped, auto scale) {
        U entries[ENTRIES];
        UNROLL for (int i = 0; i < ENTRIES; i++) entries[i] = number(i);
        gather(codebooks[TYPE].entries, entries, ENTRIES);  // all at once, or each group would wait for its own
        UNROLL for (int g = 0; g < 256 / N; g++) {
            F factor = scale(g);
            Codes<N, 2 * PEAK> group{{}, factor, factor * float(-PEAK)};
            UNROLL for (int word = 0; word < N / 4; word++) {
                int i = g * N / 8 + word / 2;
                U octet = flipped(i) | (ENTRIES == 32 ? entries[i] : entries[2 * i] | entries[2 * i + 1] << 4);
                group.words[word] = look_up(codebooks[TYPE].levels, bits(octet, word % 2 * 4, 4));
            }
            emit(g, group);
        }
    }
};

#define EACH(value) [&](int i) INLINED { return value; }

struct IQ1_S : Coded<19, 50, 32, 9> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]) * 0.125f;
        Fields<32> low(b, 2);
        Fields<16> high(b, 34);
        decode(emit, EACH(low.bits(8 * i, 8) | high.bits(i / 4 * 16 + i % 4 * 3, 3, 8)),
               EACH(high.flips_if(i / 4 * 16 + 15)), EACH(d * high.odd(16 * i + 12, 3)));
    }
};

struct IQ1_M : Coded<29, 56, 16, 9> {
    INLINE static void unpack(Blocks b, auto emit) {
        Fields<32> low(b, 0);
        Fields<16> high(b, 32), tail(b, 40);
        U pieces = (tail.at[2] >> 12 & 0x000F000F) | (tail.at[3] >> 4 & 0x0F000F00);  // the top of each 16 bits
        F d = from_half(pieces | pieces >> 12) * 0.125f;
        decode(emit, EACH(low.bits(8 * i, 8) | high.bits(4 * i, 3, 8)), EACH(high.flips_if(4 * i + 3)),
               EACH(d * tail.odd(64 + i / 4 * 16 + i % 4 * 3, 3)));
    }
};

struct IQ2_XXS : Coded<16, 66, 32, 43> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]) * 0.125f;
        Fields<64> all(b, 2);
        decode(emit, EACH(all.bits(i / 4 * 64 + i % 4 * 8, 8)), EACH(flips(packed_signs(all.at[i / 4 * 2 + 1]), i % 4)),
               EACH(d * all.odd(64 * i + 60, 4)));
    }
};

struct IQ2_XS : Coded<17, 74, 16, 43> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]) * 0.125f;
        Fields<64> codes(b, 2);
        Fields<16> tail(b, 58);
        auto signs = EACH(with_parity((codes.at[2 * i] >> 9 & 0x007F007F) | (codes.at[2 * i + 1] >> 1 & 0x7F007F00)));
        decode(emit, EACH(codes.bits(16 * i, 9)), EACH(flips(signs(i / 4), i % 2 * 2 + i / 2 % 2)),
               EACH(d * tail.odd(64 + 4 * i, 4)));
    }
};

struct IQ2_S : Coded<22, 82, 16, 43> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]) * 0.125f;
        Fields<32> low(b, 2), signs(b, 34);
        Fields<16> tail(b, 66);
        decode(emit, EACH(low.bits(8 * i, 8) | tail.bits(2 * i, 2, 8)), EACH(flips(signs.at[i / 4], i % 4)),
               EACH(d * tail.odd(64 + 4 * i, 4)));
    }
};

struct IQ3_XXS : Coded<18, 98, 32, 31, 64> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]) * 0.5f;  // its levels are halved
        Fields<64> numbers(b, 2);
        Fields<32> rest(b, 66);
        decode(emit, EACH(numbers.bits(8 * i, 8)), EACH(flips(packed_signs(rest.at[i / 4]), i % 4)),
               EACH(d * rest.odd(32 * i + 28, 4)));
    }
};

struct IQ3_S : Coded<21, 110, 32, 15, 64> {
    INLINE static void unpack(Blocks b, auto emit) {
        F d = from_half(b.words(0).at[0]);
        Fields<64> low(b, 2);
        Fields<32> signs(b, 74);
        Fields<16> high(b, 66), tail(b, 94);
        decode(emit, EACH(low.bits(8 * i, 8) | high.bits(i, 1, 8)), EACH(flips(signs.at[i / 4], i % 4)),
               EACH(d * tail.odd(96 + 4 * i, 4)));
    }
};

#undef EACH
