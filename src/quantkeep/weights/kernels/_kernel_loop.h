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
        decode_singly(job->shared, row, out, at, at + 1, block);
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
    if (at < stop) decode_singly(job->shared, row, out, at, stop, block);
}

/* Each of the next three restates what it has tested, as constants in a copy of the job. The
 * compiler then builds a loop for each usual case, with no choices left inside it. */

INLINE void NAME(walk)(Job job, int pairs, int mask, int meaning) {
    job.pairs = pairs, job.mask = mask, job.meaning = meaning;
    FOR_EACH_BLOCK(&job, NAME(run))
}

INLINE void NAME(walk_plainly)(Job job, int compute, int result) {
    job.compute = compute, job.result = result;
    job.offset = NULL, job.divide = job.has_post = 0;
    if (job.pairs == LOW_FIRST) NAME(walk)(job, LOW_FIRST, 15, TABLE);
    else if (job.pairs) NAME(walk)(job, HIGH_FIRST, 15, TABLE);
    else if (job.meaning == SIGNED) NAME(walk)(job, SINGLE, 255, SIGNED);
    else NAME(walk)(job, SINGLE, job.mask, job.meaning);
}

__attribute__((target(TARGET))) static void NAME(decode)(const Job *shared) {
    Job job = *shared;
    int plain = !job.offset && !job.divide && !job.has_post;
    if (plain && job.compute == BF16 && job.result == BF16) NAME(walk_plainly)(job, BF16, BF16);
    else if (plain && job.compute == F16 && job.result == F16) NAME(walk_plainly)(job, F16, F16);
    else if (plain && job.compute == F32) NAME(walk_plainly)(job, F32, job.result);
    else NAME(walk)(job, job.pairs, job.mask, job.meaning);
}

#undef TARGET
#undef NAME
#undef LOAD
#undef APPLY
