/* Decodes packed codes to floats: value = ((table[code] - zero) * scale + offset) * post.
 *
 * Every step rounds to the compute type, as reference.py defines it. That needs a compiler that
 * does not fuse a multiply with an add, so this file is built with -ffp-contract=off.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { F32, BF16, F16 };                /* float types */
enum { SINGLE, LOW_FIRST, HIGH_FIRST }; /* codes in a byte */
enum { TABLE, SIGNED, UNSIGNED, E4M3 }; /* what an 8-bit code means */

typedef struct Job {
    const struct Job *shared; /* the original, so that no call takes the address of a copy */
    const uint8_t *data;
    const float *table; /* 16 entries for codes of up to 4 bits, and else 256 */
    const float *scale, *zero, *offset;
    char *out;
    Py_ssize_t rows, columns, stride; /* the stride is between rows of data */
    Py_ssize_t tall, wide, grid_columns;
    int pairs, shift, mask, meaning;
    int compute, result, divide, has_post;
    float post;
    int tame; /* see has_numbers */
} Job;

typedef struct {
    float zero, scale, offset;
} Block;

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline uint16_t to_f16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, size = bits_of(value) & 0x7FFFFFFF;
    if (size > 0x7F800000) return sign | 0x7E00;
    if (size >= 0x477FF000) return sign | 0x7C00; /* 65520 and above round to infinity */
    /* Adding 0.5 leaves a subnormal's multiples of 2**-24 in the low bits, rounded to even. */
    if (size < 0x38800000) return sign | (bits_of(float_of(size) + 0.5f) - 0x3F000000);
    return sign | (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
}

static inline float from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7FFF;
    if (size >= 0x7C00) return float_of(sign | 0x7F800000 | size << 13);
    if (size < 0x400) return float_of(sign | bits_of(size * 0x1p-24f));
    return float_of(sign | ((size << 13) + 0x38000000));
}

static inline float rounded(float value, int type) {
    if (type == F32) return value;
    return type == BF16 ? float_of((uint32_t)to_bf16(value) << 16) : from_f16(to_f16(value));
}

/* One value at a time: the portable kernel, and the ends of blocks in the others. */
static void decode_singly(const Job *job, const uint8_t *row, char *out, Py_ssize_t start,
                          Py_ssize_t stop, Block block) {
    for (Py_ssize_t at = start; at < stop; at++) {
        int high = (at & 1) == (job->pairs == LOW_FIRST);
        int code = job->pairs ? row[at / 2] >> 4 * high & 15 : row[at] >> job->shift & job->mask;
        float value = job->table[code];
        if (job->zero) value = rounded(value - block.zero, job->compute);
        value = rounded(job->divide ? value / block.scale : value * block.scale, job->compute);
        if (job->offset) value = rounded(value + block.offset, job->compute);
        if (job->has_post) value = rounded(value * job->post, job->compute);
        if (job->result == F32) ((float *)out)[at] = value;
        else ((uint16_t *)out)[at] = job->result == BF16 ? to_bf16(value) : to_f16(value);
    }
}

/* The walk over rows and blocks, around a statement that decodes a block from start to stop. */
#define FOR_EACH_BLOCK(job, statement)                                                       \
    for (Py_ssize_t r = 0, top = 0, first = 0; r < (job)->rows; r++) {                       \
        const uint8_t *row = (job)->data + r * (job)->stride;                                \
        char *out = (job)->out + r * (job)->columns * ((job)->result == F32 ? 4 : 2);        \
        if (r - top == (job)->tall) top = r, first += (job)->grid_columns;                   \
        for (Py_ssize_t start = 0, stop, cell = first; start < (job)->columns; start = stop) { \
            stop = (job)->columns - start < (job)->wide ? (job)->columns : start + (job)->wide; \
            Block block = {(job)->zero ? (job)->zero[cell] : 0, (job)->scale[cell],          \
                           (job)->offset ? (job)->offset[cell] : 0};                         \
            statement;                                                                       \
            cell++;                                                                          \
        }                                                                                    \
    }

static void decode_portable(const Job *job) {
    FOR_EACH_BLOCK(job, decode_singly(job, row, out, start, stop, block))
}

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_VECTORS 1
#include "_kernel_x86.h"
#include <cpuid.h>

/* __builtin_cpu_supports knows "f16c" only from GCC 11 on. */
static int has_f16c(void) {
    unsigned int a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

#include "_kernel_round.h"

/* How many floats this processor takes at once. */
static int widest(void) {
#ifdef HAS_VECTORS
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx2") && has_f16c()) return 8;
#endif
    return 1;
}

/* Asked once, since a virtual machine traps each cpuid. */
static int most;

static PyObject *py_widest(PyObject *self, PyObject *unused) { return PyLong_FromLong(most); }

/* The arguments are addresses and sizes that decode.py has checked. */
static PyObject *py_decode(PyObject *self, PyObject *args) {
    Job job = {&job};
    int width;
    unsigned long long data, table, scale, zero, offset, out;
    if (!PyArg_ParseTuple(args, "i(KKKKKK)(nnn)(nnn)(iiii)(iippf)", &width, &data, &table, &scale,
                          &zero, &offset, &out, &job.rows, &job.columns, &job.stride, &job.tall,
                          &job.wide, &job.grid_columns, &job.pairs, &job.shift, &job.mask,
                          &job.meaning, &job.compute, &job.result, &job.divide, &job.has_post,
                          &job.post))
        return NULL;
    job.data = (const uint8_t *)(uintptr_t)data;
    job.table = (const float *)(uintptr_t)table;
    job.scale = (const float *)(uintptr_t)scale;
    job.zero = (const float *)(uintptr_t)zero;
    job.offset = (const float *)(uintptr_t)offset;
    job.out = (char *)(uintptr_t)out;
    void (*decode)(const Job *) = decode_portable;
#ifdef HAS_VECTORS
    if (width > most) width = most;
    if (width >= 8) decode = width == 16 ? decode_avx512 : decode_avx2;
#endif
    Py_BEGIN_ALLOW_THREADS
    decode(&job);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_ranges(PyObject *self, PyObject *args) {
    Groups groups = {0};
    int width;
    unsigned long long values, low, high;
    if (!PyArg_ParseTuple(args, "i(Kinn)KK", &width, &values, &groups.type, &groups.count,
                          &groups.size, &low, &high))
        return NULL;
    groups.values = (const void *)(uintptr_t)values;
    Py_BEGIN_ALLOW_THREADS
    CHOSEN(ranges, width)(groups, (float *)(uintptr_t)low, (float *)(uintptr_t)high);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_encode(PyObject *self, PyObject *args) {
    Groups groups = {0};
    int width, kind;
    unsigned long long values, scale, zero, midpoints, out;
    if (!PyArg_ParseTuple(args, "i(Kinn)i(KKKK)", &width, &values, &groups.type, &groups.count,
                          &groups.size, &kind, &scale, &zero, &midpoints, &out))
        return NULL;
    groups.values = (const void *)(uintptr_t)values;
    Rounding rounding = {kind, (const float *)(uintptr_t)scale, (const int8_t *)(uintptr_t)zero,
                         (const float *)(uintptr_t)midpoints};
    Py_BEGIN_ALLOW_THREADS
    CHOSEN(encode, width)(groups, rounding, (uint8_t *)(uintptr_t)out);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_copy(PyObject *self, PyObject *args) {
    unsigned long long target, source;
    Py_ssize_t size, at = 0;
    if (!PyArg_ParseTuple(args, "KKn", &target, &source, &size)) return NULL;
    char *to = (char *)(uintptr_t)target;
    const char *from = (const char *)(uintptr_t)source;
    Py_BEGIN_ALLOW_THREADS
#ifdef HAS_VECTORS
    /* A streaming store needs an aligned address, and a fence before another thread reads. */
    for (; target % 16 == 0 && at + 16 <= size; at += 16)
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    _mm_sfence();
#endif
    memcpy(to + at, from + at, size - at);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"copy", py_copy, METH_VARARGS, NULL},
    {"ranges", py_ranges, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"widest", py_widest, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    most = widest();
    return PyModule_Create(&module);
}
