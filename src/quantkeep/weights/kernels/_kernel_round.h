/* Rounding finite floats to the built-in schemes' codes, as schemes.py defines it.
 *
 * The loops are plain, and compare floats by their bits, so that a compiler makes vector code.
 */

enum { TO_INT8, TO_INT4, TO_E4M3, TO_E2M1, TO_NEAREST };

typedef struct {
    const void *values;
    int type;
    Py_ssize_t count, size;
} Groups;

typedef struct {
    int kind;
    const float *scale;
    const int8_t *zero;
    const float *midpoints; /* the 15 between the values of a table, for TO_NEAREST */
} Rounding;

#ifdef __GNUC__
#define PLAIN static inline __attribute__((always_inline))
#else
#define PLAIN static inline
#endif
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define PIECE 1024

/* As signed integers the greatest bits are the greatest value, and as unsigned ones the least. A
 * NaN is past infinity either way, so it shows. */
PLAIN void find_ranges(Groups groups, float *low, float *high) {
    for (Py_ssize_t group = 0; group < groups.count; group++) {
        if (groups.type == F32) {
            const int32_t *bits = (const int32_t *)groups.values + group * groups.size;
            int32_t top = 0;
            uint32_t bottom = 0x80000000;
            for (Py_ssize_t at = 0; at < groups.size; at++)
                top = GREATER(top, bits[at]), bottom = GREATER(bottom, (uint32_t)bits[at]);
            low[group] = float_of(bottom), high[group] = float_of(top);
        } else {
            const int16_t *bits = (const int16_t *)groups.values + group * groups.size;
            int16_t top = 0;
            uint16_t bottom = 0x8000;
            for (Py_ssize_t at = 0; at < groups.size; at++) {
                int16_t value = bits[at];
                uint16_t pattern = value;
                top = GREATER(top, value), bottom = GREATER(bottom, pattern);
            }
            low[group] = groups.type == F16 ? from_f16(bottom) : float_of((uint32_t)bottom << 16);
            high[group] = groups.type == F16 ? from_f16(top) : float_of((uint32_t)top << 16);
        }
    }
}

PLAIN void widen(Groups groups, Py_ssize_t first, Py_ssize_t count, float *out) {
    const uint16_t *halves = (const uint16_t *)groups.values + first;
    if (groups.type == F32) memcpy(out, (const float *)groups.values + first, count * 4);
    else if (groups.type == BF16)
        for (Py_ssize_t at = 0; at < count; at++) out[at] = float_of((uint32_t)halves[at] << 16);
    else
        for (Py_ssize_t at = 0; at < count; at++) {
            /* A subnormal is a normal number less the least one, which spares a slow operand. */
            uint32_t size = (uint32_t)(halves[at] & 0x7FFF) << 13, small = -(size < 0x800000);
            float value = float_of(size + 0x38000000 + (small & 0x800000));
            value -= float_of(small & 0x38800000);
            out[at] = float_of(bits_of(value) | (uint32_t)(halves[at] & 0x8000) << 16);
        }
}

/* Added to 1.5 * 2 ** 23, a small value rounds to an integer in the lowest bits of the sum. */
PLAIN int32_t to_integer(float value, int32_t zero, int32_t largest) {
    int32_t size = bits_of(value) & 0x7FFFFFFF;
    value = float_of(LESSER(size, 0x44000000) | (bits_of(value) & 0x80000000));
    int32_t code = (int32_t)bits_of(value + 0x1.8p23f) - 0x4B400000 + zero;
    code = LESSER(code, largest);
    return GREATER(code, -largest - 1);
}

/* The same for a float format, whose steps grow with the power of two. */
PLAIN uint32_t to_small_float(float value, int mantissa, float least_normal, float largest, int sign) {
    int32_t size = bits_of(value) & 0x7FFFFFFF, least = bits_of(least_normal);
    size = LESSER(size, (int32_t)bits_of(largest));
    int32_t power = GREATER(size & 0x7F800000, least);
    uint32_t steps = bits_of(float_of(size) + float_of(power + ((23 - mantissa) << 23)));
    return steps + ((power - least) >> (23 - mantissa)) + (bits_of(value) >> 31 << sign);
}

PLAIN void find_codes(Groups groups, Rounding rounding, uint8_t *restrict out) {
    float values[PIECE], midpoints[15];
    int32_t zeros[PIECE] = {0};
    if (rounding.kind == TO_NEAREST) memcpy(midpoints, rounding.midpoints, sizeof midpoints);
    for (Py_ssize_t first = 0, all = groups.count * groups.size; first < all; first += PIECE) {
        Py_ssize_t count = LESSER(PIECE, all - first), at = 0;
        widen(groups, first, count, values);
        for (Py_ssize_t group = first / groups.size; at < count; group++) {
            Py_ssize_t stop = LESSER(count, (group + 1) * groups.size - first);
            float scale = rounding.scale[group];
            int32_t zero = rounding.zero ? rounding.zero[group] : 0;
            for (; at < stop; at++) values[at] /= scale, zeros[at] = zero;
        }
#define EACH(code) for (at = 0; at < count; at++) out[first + at] = (uint8_t)(code)
        if (rounding.kind == TO_INT8) EACH(to_integer(values[at], zeros[at], 127));
        else if (rounding.kind == TO_INT4) EACH(to_integer(values[at], zeros[at], 7) + 8);
        else if (rounding.kind == TO_E4M3) EACH(to_small_float(values[at], 3, 0x1p-6f, 448, 7));
        else if (rounding.kind == TO_E2M1) EACH(to_small_float(values[at], 1, 1, 6, 3));
        else
            for (at = 0; at < count; at++) {
                int32_t code = 0;
                for (int step = 0; step < 15; step++) code += midpoints[step] < values[at];
                out[first + at] = (uint8_t)code;
            }
#undef EACH
    }
}

static void ranges_portable(Groups groups, float *low, float *high) { find_ranges(groups, low, high); }

static void encode_portable(Groups groups, Rounding rounding, uint8_t *out) {
    find_codes(groups, rounding, out);
}

#ifdef HAS_VECTORS
__attribute__((target("avx2"))) static void ranges_avx2(Groups groups, float *low, float *high) {
    find_ranges(groups, low, high);
}

__attribute__((target("avx2"))) static void encode_avx2(Groups groups, Rounding rounding, uint8_t *out) {
    find_codes(groups, rounding, out);
}

#define CHOSEN(name, width) (LESSER(width, most) >= 8 ? name##_avx2 : name##_portable)
#else
#define CHOSEN(name, width) name##_portable
#endif
