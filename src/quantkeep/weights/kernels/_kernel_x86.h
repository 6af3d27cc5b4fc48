/* The vector operations of AVX-512 and AVX2, and one kernel built from each set. */
#include <immintrin.h>

#define NEAREST (_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define INLINE static inline __attribute__((always_inline, target(TARGET)))

/* Spread the nibbles of eight bytes over sixteen, in column order. */
static inline __m128i spread_nibbles(const uint8_t *bytes, int pairs) {
    __m128i packed = _mm_loadl_epi64((const __m128i *)bytes), mask = _mm_set1_epi8(15);
    __m128i low = _mm_and_si128(packed, mask), high = _mm_and_si128(_mm_srli_epi16(packed, 4), mask);
    return pairs == LOW_FIRST ? _mm_unpacklo_epi8(low, high) : _mm_unpacklo_epi8(high, low);
}

/* Each set works on sixteen floats at a time, however many registers that takes. */

#define TARGET "avx512f"
#define NAME(name) name##_avx512
typedef __m512 Floats_avx512;

#define LOAD(values) _mm512_loadu_ps(values)
#define APPLY(operation, values, operand) _mm512_##operation##_ps(values, _mm512_set1_ps(operand))

INLINE __m512 round_avx512(__m512 values, int type) {
    if (type == F32) return values;
    if (type == F16) return _mm512_cvtph_ps(_mm512_cvtps_ph(values, NEAREST));
    __m512i bits = _mm512_castps_si512(values);
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    bits = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd);
    __mmask16 number = _mm512_cmp_ps_mask(values, values, _CMP_ORD_Q);
    return _mm512_castsi512_ps(_mm512_mask_and_epi32(_mm512_set1_epi32(0x7FC00000), number, bits,
                                                     _mm512_set1_epi32(~0xFFFF)));
}

INLINE __m512 select_avx512(__m512 levels, __m128i codes) {
    return _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(codes), levels);
}

INLINE __m512 values_avx512(const float *table, __m128i codes, int meaning) {
    if (meaning == SIGNED) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes));
    __m512i wide = _mm512_cvtepu8_epi32(codes);
    if (meaning == UNSIGNED) return _mm512_cvtepi32_ps(wide);
    /* A gather is slow on AMD. Five bits pick from 32 entries, and each other bit from two picks. */
    __m512 picks[8];
    for (int at = 0; at < 8; at++, table += 32)
        picks[at] = _mm512_permutex2var_ps(LOAD(table), wide, LOAD(table + 16));
    for (int level = 0; level < 3; level++) {
        __mmask16 set = _mm512_test_epi32_mask(wide, _mm512_set1_epi32(32 << level));
        for (int at = 0; at < 4 >> level; at++)
            picks[at] = _mm512_mask_blend_ps(set, picks[2 * at], picks[2 * at + 1]);
    }
    return picks[0];
}

INLINE void store_avx512(char *out, Py_ssize_t at, __m512 values, int type) {
    if (type == F32) {
        _mm512_storeu_ps((float *)out + at, values);
        return;
    }
    __m512i upper = _mm512_srli_epi32(_mm512_castps_si512(values), 16);
    __m256i halves = type == F16 ? _mm512_cvtps_ph(values, NEAREST) : _mm512_cvtepi32_epi16(upper);
    _mm256_storeu_si256((__m256i *)((uint16_t *)out + at), halves);
}

#include "_kernel_loop.h"

#define TARGET "avx2,f16c"
#define NAME(name) name##_avx2
typedef struct {
    __m256 first, second;
} Floats_avx2;

#define LOAD(values) ((Floats_avx2){_mm256_loadu_ps(values), _mm256_loadu_ps((values) + 8)})
#define APPLY(operation, values, operand)                                          \
    ((Floats_avx2){_mm256_##operation##_ps((values).first, _mm256_set1_ps(operand)), \
                   _mm256_##operation##_ps((values).second, _mm256_set1_ps(operand))})

INLINE __m256 round_half(__m256 values, int type) {
    if (type == F32) return values;
    if (type == F16) return _mm256_cvtph_ps(_mm256_cvtps_ph(values, NEAREST));
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
    bits = _mm256_and_si256(bits, _mm256_set1_epi32(~0xFFFF));
    return _mm256_blendv_ps(_mm256_castsi256_ps(_mm256_set1_epi32(0x7FC00000)),
                            _mm256_castsi256_ps(bits), _mm256_cmp_ps(values, values, _CMP_ORD_Q));
}

INLINE Floats_avx2 round_avx2(Floats_avx2 values, int type) {
    return (Floats_avx2){round_half(values.first, type), round_half(values.second, type)};
}

INLINE __m256 select_half(Floats_avx2 levels, __m128i codes) {
    __m256i wide = _mm256_cvtepu8_epi32(codes);
    /* A permutation reads three bits of a code. The fourth, as a sign, picks the register. */
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(levels.first, wide),
                            _mm256_permutevar8x32_ps(levels.second, wide),
                            _mm256_castsi256_ps(_mm256_slli_epi32(wide, 28)));
}

INLINE Floats_avx2 select_avx2(Floats_avx2 levels, __m128i codes) {
    return (Floats_avx2){select_half(levels, codes), select_half(levels, _mm_srli_si128(codes, 8))};
}

INLINE __m256 values_half(const float *table, __m128i codes, int meaning) {
    if (meaning == SIGNED) return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes));
    __m256i wide = _mm256_cvtepu8_epi32(codes);
    return meaning == UNSIGNED ? _mm256_cvtepi32_ps(wide) : _mm256_i32gather_ps(table, wide, 4);
}

INLINE Floats_avx2 values_avx2(const float *table, __m128i codes, int meaning) {
    return (Floats_avx2){values_half(table, codes, meaning),
                         values_half(table, _mm_srli_si128(codes, 8), meaning)};
}

INLINE void store_avx2(char *out, Py_ssize_t at, Floats_avx2 values, int type) {
    __m128i *halves = (__m128i *)((uint16_t *)out + at);
    if (type == F32) {
        _mm256_storeu_ps((float *)out + at, values.first);
        _mm256_storeu_ps((float *)out + at + 8, values.second);
    } else if (type == F16) {
        _mm_storeu_si128(halves, _mm256_cvtps_ph(values.first, NEAREST));
        _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(values.second, NEAREST));
    } else {
        __m256i packed =
            _mm256_packus_epi32(_mm256_srli_epi32(_mm256_castps_si256(values.first), 16),
                                _mm256_srli_epi32(_mm256_castps_si256(values.second), 16));
        _mm256_storeu_si256((__m256i *)halves, _mm256_permute4x64_epi64(packed, 0xD8));
    }
}

#include "_kernel_loop.h"
