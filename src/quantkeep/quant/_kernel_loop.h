/* The vector kernel. It is included once for each instruction set, whose macros it then drops. */

/* The result is rounded already where it will be stored as bfloat16, which only truncates. */
INLINE NAME(Floats) NAME(affine)(const Job *job, NAME(Floats) values, Block block) {
    if (job->zero) values = NAME(round)(APPLY(sub, values, block.zero), job->compute);
    values = job->divide ? APPLY(div, values, block.scale) : APPLY(mul, values, block.scale);
    values = NAME(round)(values, job->compute);
    if (job->offset) values = NAME(round)(APPLY(add, values, block.offset), job->compute);
    if (job->has_post) values = NAME(round)(APPLY(mul, values, job->post), job->compute);
    return job->result == BF16 && job->compute != BF16 ? NAME(round)(values, BF16) : values;
}

INLINE __m128i NAME(codes)(const Job *job, const uint8_t *row, Py_ssize_t at) {
    if (job->pairs) return spread_nibbles(row + at / 2, job->pairs);
    __m128i bytes = _mm_loadu_si128((const __m128i *)(row + at));
    if (job->mask == 255) return bytes;
    bytes = _mm_srl_epi16(bytes, _mm_cvtsi32_si128(job->shift));
    return _mm_and_si128(bytes, _mm_set1_epi8(job->mask));
}

INLINE void NAME(run)(const Job *job, const uint8_t *row, char *out, Py_ssize_t at,
                      Py_ssize_t stop, Block block) {
    if (job->pairs && at & 1) {
        decode_singly(job, row, out, at, at + 1, block);
        at++;
    }
    if (job->mask <= 15) {
        /* A block has only sixteen values, so compute those and then just look them up. */
        NAME(Floats) levels = NAME(affine)(job, LOAD(job->table), block);
        for (; at + 16 <= stop; at += 16)
            NAME(store)(out, at, NAME(select)(levels, NAME(codes)(job, row, at)), job->result);
    } else {
        for (; at + 16 <= stop; at += 16) {
            NAME(Floats) values = NAME(values)(job->table, NAME(codes)(job, row, at), job->meaning);
            NAME(store)(out, at, NAME(affine)(job, values, block), job->result);
        }
    }
    if (at < stop) decode_singly(job, row, out, at, stop, block);
}

__attribute__((target(TARGET))) static void NAME(decode)(const Job *shared) {
    /* A copy that no store can alias stays in registers. */
    const Job job = *shared;
    FOR_EACH_BLOCK(&job, NAME(run))
}

#undef TARGET
#undef NAME
#undef LOAD
#undef APPLY
