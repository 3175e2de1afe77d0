// What a block unpacks to, and how that is multiplied. Each lane belongs to a different row of the matrix.
//
// `accumulate` adds one group of P panels times R activation rows to their sums. The group is number `index` of those
// that start at byte `offset` of each row. The arithmetic of one sum is the same for every P and R.
#pragma once

constexpr int SIGNED = 128;  // as TOP: the codes are any int8

// N weights, each `scale * code + bias`, with codes from 0 to TOP. N is 16 or 32.
template <int N, int TOP> struct Codes {
    static constexpr int SIZE = N, PREPARED_BYTES = sizeof(Quantised);

    U words[N / 4];
    F scale, bias;  // SIGNED codes have no bias

    // Brings the group into the form that `accumulate` reads.
    INLINE Codes ready() const {
        Codes group = *this;
        if constexpr (TOP == SIGNED && WIDE_SUMS) {
            UNROLL for (U& word : group.words) word ^= 0x80808080;
            group.bias = scale * -128.f;
        }
        return group;
    }

    float first_lane(int i) const {
        uint8_t code = words[i / 4][0] >> 8 * (i % 4);
        return scale[0] * (TOP == SIGNED && !WIDE_SUMS ? int8_t(code) : code) + bias[0];
    }

    template <int P, int R>
    INLINE static void accumulate(const Codes* groups, const uint8_t* const* rows, size_t offset, int index,
                                  F (*sums)[P]) {
        constexpr int RUN = WIDE_SUMS ? N / 4 : lesser(N / 4, 32767 / (2 * 127 * TOP));  // words that fit a partial sum
        const int half = N == 16 ? index % 2 : 0;
        auto input = [&](int r) INLINED { return (const Quantised*)(rows[r] + offset) + index * N / 32; };
        I partial[R][P], total[R][P] = {};
        UNROLL for (int i = 0; i < N / 4; i++) {
            UNROLL for (int r = 0; r < R; r++) {
                I x = I{} + load<int32_t>(input(r)->codes + 16 * half + 4 * i);
                UNROLL for (int p = 0; p < P; p++) {
                    partial[r][p] = dot4<TOP == SIGNED>(i % RUN ? partial[r][p] : I{}, groups[p].words[i], x);
                    if ((i + 1) % RUN == 0 || i + 1 == N / 4) total[r][p] += widen(partial[r][p]);
                }
            }
        }
        UNROLL for (int r = 0; r < R; r++) {
            F scale = splat(input(r)->scale), sum = splat(N == 16 ? input(r)->half_sums[half] : input(r)->sum);
            UNROLL for (int p = 0; p < P; p++) {
                F dot = to_float(total[r][p]);
                if (TOP == SIGNED && !WIDE_SUMS) dot *= groups[p].scale;
                else dot = fma(dot, groups[p].scale, sum * groups[p].bias);
                sums[r][p] = fma(dot, scale, sums[r][p]);
            }
        }
    }
};

// A scale for every 32 activations keeps an outlier from costing the others their precision.
void quantise(const float* x, int width, uint8_t* prepared) {
    constexpr int COUNT = 32 / LANES;
    for (Quantised* out = (Quantised*)prepared; width > 0; width -= 32, x += 32, out++) {
        F values[COUNT], sizes{}, sums[2] = {};
        UNROLL for (int i = 0; i < COUNT; i++) {
            values[i] = load<F>(x + i * LANES);
            sizes = max(sizes, F(U(values[i]) & 0x7FFFFFFF));
        }
        float peak = max_of(sizes), inverse = peak > 1e-30f ? 127 / peak : 0;
        UNROLL for (int i = 0; i < COUNT; i++) {
            F shifted = fma(values[i], splat(inverse), splat(ROUNDER));
            store_bytes(out->codes + i * LANES, I(shifted) - I(splat(ROUNDER)));
            sums[2 * i / COUNT] += shifted - ROUNDER;
        }
        out->scale = peak * (1.f / 127);
        out->half_sums[0] = sum_of(sums[0]), out->half_sums[1] = sum_of(sums[1]);
        out->sum = out->half_sums[0] + out->half_sums[1];
    }
}

struct Floats {
    static constexpr int SIZE = 16, PREPARED_BYTES = 32 * sizeof(float);

    F values[SIZE];

    INLINE const Floats& ready() const { return *this; }
    float first_lane(int i) const { return values[i][0]; }

    template <int P, int R>
    INLINE static void accumulate(const Floats* groups, const uint8_t* const* rows, size_t offset, int index,
                                  F (*sums)[P]) {
        F partial[R][P] = {};
        UNROLL for (int i = 0; i < SIZE; i++) {
            UNROLL for (int r = 0; r < R; r++) {
                F x = splat(load<float>(rows[r] + offset + 4 * (SIZE * index + i)));
                UNROLL for (int p = 0; p < P; p++) partial[r][p] = fma(groups[p].values[i], x, partial[r][p]);
            }
        }
        UNROLL for (int r = 0; r < R; r++) {
            UNROLL for (int p = 0; p < P; p++) sums[r][p] += partial[r][p];
        }
    }
};

void pad(const float* x, int width, uint8_t* prepared) {
    memcpy(prepared, x, 4 * width);
    memset(prepared + 4 * width, 0, 4 * (-width & 31));
}
