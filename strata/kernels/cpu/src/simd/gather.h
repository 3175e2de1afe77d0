// For AVX2 and AVX-512. Their gather instructions take twice as long on Zen, and microcode slows them on Intel.
#pragma once

[[gnu::noinline]] void gather(const uint32_t* table, U* words, int count) {
    __m256i* eights = reinterpret_cast<__m256i*>(words);
    _Pragma("GCC unroll 2") for (__m256i* v = eights; v < eights + count * LANES / 8; v++) {
        auto lane = [&](int i) INLINED { return _mm256_set1_epi32(table[((uint32_t*)v)[i]]); };
        auto pair = [&](int i) INLINED { return _mm256_blend_epi32(lane(i), lane(i + 1), 0xAA); };
        auto four = [&](int i) INLINED { return _mm256_blend_epi32(pair(i), pair(i + 2), 0xCC); };
        *v = _mm256_blend_epi32(four(0), four(4), 0xF0);
    }
}
