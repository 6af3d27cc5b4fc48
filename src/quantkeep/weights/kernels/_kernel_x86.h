/* The vector operations of AVX-512 and AVX2, and one kernel built from each set. */
#include <immintrin.h>

#define NEAREST (_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define INLINE static inline __attribute__((always_inline, target(TARGET)))

/* Stores wait for their memory to be read, and the processor looks ahead only within a page. */
static inline __attribute__((always_inline)) void prefetch(const void *address) {
    __builtin_prefetch((const void *)((uintptr_t)address + 2048));
}

/* What both sets share. */

#define TARGET "avx2,f16c"

/* Sixteen codes, one in each byte. */
INLINE __m128i codes_16(const Job *job, const uint8_t *row, Py_ssize_t at) {
    if (job->pairs) {
        __m128i low = _mm_loadl_epi64((const __m128i *)(row + at / 2));
        __m128i high = _mm_srli_epi16(low, 4);
        low = job->pairs == LOW_FIRST ? _mm_unpacklo_epi8(low, high) : _mm_unpacklo_epi8(high, low);
        return _mm_and_si128(low, _mm_set1_epi8(15));
    }
    __m128i bytes = _mm_loadu_si128((const __m128i *)(row + at));
    if (job->mask == 255) return bytes;
    bytes = _mm_srl_epi16(bytes, _mm_cvtsi32_si128(job->shift));
    return _mm_and_si128(bytes, _mm_set1_epi8(job->mask));
}

/* Thirty-two codes, whose quarters lie in the order 0, 2, 1, 3. Unpacking bytes works within each
 * half of a register, and so puts them back. */
INLINE __m256i codes_32(const Job *job, const uint8_t *row, Py_ssize_t at) {
    if (job->pairs) {
        __m256i low = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(row + at / 2)));
        low = _mm256_shuffle_epi8(low, _mm256_setr_epi8(
            0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11, -1,
            4, -1, 5, -1, 6, -1, 7, -1, 12, -1, 13, -1, 14, -1, 15, -1));
        low = job->pairs == LOW_FIRST
                  ? _mm256_or_si256(low, _mm256_slli_epi16(low, 4))
                  : _mm256_or_si256(_mm256_srli_epi16(low, 4), _mm256_slli_epi16(low, 8));
        return _mm256_and_si256(low, _mm256_set1_epi8(15));
    }
    __m256i bytes = _mm256_permute4x64_epi64(_mm256_loadu_si256((const __m256i *)(row + at)), 0xD8);
    bytes = _mm256_srl_epi16(bytes, _mm_cvtsi32_si128(job->shift));
    return _mm256_and_si256(bytes, _mm256_set1_epi8(job->mask));
}

/* Sixteen 16-bit floats, as their low bytes and then their high bytes, which a shuffle picks from. */
INLINE __m256i planes_of(__m256i halves) {
    __m128i apart = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    halves = _mm256_shuffle_epi8(halves, _mm256_broadcastsi128_si256(apart));
    return _mm256_permute4x64_epi64(halves, 0xD8);
}

/* Look up whole runs of sixteen codes, and return where they end. */
INLINE Py_ssize_t look_up(const Job *job, const uint8_t *row, uint16_t *out, Py_ssize_t at,
                          Py_ssize_t stop, __m256i planes) {
    __m256i lows = _mm256_permute4x64_epi64(planes, 0x44);
    __m256i highs = _mm256_permute4x64_epi64(planes, 0xEE);
    for (; at + 32 <= stop; at += 32) {
        __m256i codes = codes_32(job, row, at);
        __m256i low = _mm256_shuffle_epi8(lows, codes), high = _mm256_shuffle_epi8(highs, codes);
        prefetch(out + at);
        _mm256_storeu_si256((__m256i *)(out + at), _mm256_unpacklo_epi8(low, high));
        _mm256_storeu_si256((__m256i *)(out + at + 16), _mm256_unpackhi_epi8(low, high));
    }
    if (at + 16 > stop) return at;
    __m128i codes = codes_16(job, row, at);
    __m128i low = _mm_shuffle_epi8(_mm256_castsi256_si128(lows), codes);
    __m128i high = _mm_shuffle_epi8(_mm256_castsi256_si128(highs), codes);
    prefetch(out + at);
    _mm_storeu_si128((__m128i *)(out + at), _mm_unpacklo_epi8(low, high));
    _mm_storeu_si128((__m128i *)(out + at + 8), _mm_unpackhi_epi8(low, high));
    return at + 16;
}

/* E4M3 codes as the float16 values that are 256 times smaller. NaN's code becomes a number. */
INLINE __m256i e4m3_halves(__m128i codes) {
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
    return _mm256_and_si256(shifted, _mm256_set1_epi16((short)0xBFFF));
}

#undef TARGET

/* The levels of the scales that were seen last. Short blocks have scales of few bits, and would
 * spend most of their time on computing the same levels again. */
#define REMEMBERED 1024
typedef struct {
    uint32_t scales[REMEMBERED];
    __m256i planes[REMEMBERED];
} Memory;

/* Whether no step can give a NaN, for a table and a ``post`` that ``is_tame`` has passed. Operands
 * below 2 ** 14 overflow nothing before the scale, and after it infinity only meets numbers. */
static inline int has_numbers(const Job *job, Block block) {
    return job->tame && fabsf(block.scale) < 0x1p100f && (!job->divide || block.scale != 0) &&
           (!job->zero || fabsf(block.zero) < 0x1p14f) &&
           (!job->offset || fabsf(block.offset) < 0x1p100f);
}

static int is_tame(const float *table, int count, const Job *job) {
    for (int code = 0; code < count; code++)
        if (!(fabsf(table[code]) < 0x1p14f)) return 0;
    return !job->has_post || (job->post != 0 && fabsf(job->post) < 0x1p100f);
}

/* Each set works on sixteen floats at a time, however many registers that takes. */

#define TARGET "avx512f,f16c"
#define NAME(name) name##_avx512
typedef __m512 Floats_avx512;

#define LOAD(values) _mm512_loadu_ps(values)
#define APPLY(operation, values, operand) _mm512_##operation##_ps(values, _mm512_set1_ps(operand))

/* The upper half of each result is the nearest bfloat16. A NaN needs care, which costs. */
INLINE __m512i nearest_avx512(__m512 values, int numbers) {
    __m512i bits = _mm512_castps_si512(values);
    __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    bits = _mm512_mask_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd, bits,
                                 _mm512_set1_epi32(0x8000));
    if (numbers) return bits;
    __mmask16 nan = _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
    return _mm512_mask_mov_epi32(bits, nan, _mm512_set1_epi32(0x7FC00000));
}

INLINE __m512 round_avx512(__m512 values, int type, int numbers) {
    if (type == F32) return values;
    if (type == F16) return _mm512_cvtph_ps(_mm512_cvtps_ph(values, NEAREST));
    return _mm512_castsi512_ps(
        _mm512_and_si512(nearest_avx512(values, numbers), _mm512_set1_epi32(~0xFFFF)));
}

INLINE __m256i halves_avx512(__m512 values, int type, int numbers) {
    if (type == F16) return _mm512_cvtps_ph(values, NEAREST);
    return _mm512_cvtepi32_epi16(_mm512_srli_epi32(nearest_avx512(values, numbers), 16));
}

INLINE __m512 select_avx512(__m512 levels, __m128i codes) {
    return _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(codes), levels);
}

INLINE __m512 values_avx512(const float *table, __m128i codes, int meaning) {
    if (meaning == SIGNED) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes));
    if (meaning == E4M3) return _mm512_cvtph_ps(e4m3_halves(codes));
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

INLINE void store_avx512(float *out, __m512 values) { _mm512_storeu_ps(out, values); }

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

INLINE __m256i nearest_half(__m256 values, int numbers) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
    if (numbers) return bits;
    __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    return _mm256_blendv_epi8(bits, _mm256_set1_epi32(0x7FC00000), nan);
}

INLINE __m256 round_half(__m256 values, int type, int numbers) {
    if (type == F32) return values;
    if (type == F16) return _mm256_cvtph_ps(_mm256_cvtps_ph(values, NEAREST));
    return _mm256_castsi256_ps(
        _mm256_and_si256(nearest_half(values, numbers), _mm256_set1_epi32(~0xFFFF)));
}

INLINE Floats_avx2 round_avx2(Floats_avx2 values, int type, int numbers) {
    return (Floats_avx2){round_half(values.first, type, numbers),
                         round_half(values.second, type, numbers)};
}

INLINE __m256i halves_avx2(Floats_avx2 values, int type, int numbers) {
    if (type == F16)
        return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm256_cvtps_ph(values.first, NEAREST)),
                                       _mm256_cvtps_ph(values.second, NEAREST), 1);
    __m256i packed = _mm256_packus_epi32(_mm256_srli_epi32(nearest_half(values.first, numbers), 16),
                                         _mm256_srli_epi32(nearest_half(values.second, numbers), 16));
    return _mm256_permute4x64_epi64(packed, 0xD8);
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
    if (meaning == E4M3) {
        __m256i halves = e4m3_halves(codes);
        return (Floats_avx2){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                             _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    }
    return (Floats_avx2){values_half(table, codes, meaning),
                         values_half(table, _mm_srli_si128(codes, 8), meaning)};
}

INLINE void store_avx2(float *out, Floats_avx2 values) {
    _mm256_storeu_ps(out, values.first);
    _mm256_storeu_ps(out + 8, values.second);
}

#include "_kernel_loop.h"
