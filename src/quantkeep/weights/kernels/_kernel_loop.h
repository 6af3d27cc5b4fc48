/* The vector kernel. It is included once for each instruction set, whose macros it then drops. */

/* Each step rounds what the one before it left. Storing rounds the last, unless that takes two. */
INLINE NAME(Floats) NAME(affine)(const Job *job, NAME(Floats) values, Block block, int numbers) {
    if (job->zero) values = NAME(round)(APPLY(sub, values, block.zero), job->compute, numbers);
    values = job->divide ? APPLY(div, values, block.scale) : APPLY(mul, values, block.scale);
    if (job->offset) values = APPLY(add, NAME(round)(values, job->compute, numbers), block.offset);
    if (job->has_post) values = APPLY(mul, NAME(round)(values, job->compute, numbers), job->post);
    return job->compute == job->result ? values : NAME(round)(values, job->compute, numbers);
}

/* A block of narrow codes has only sixteen values, so compute those and then just look them up. */
INLINE __m256i NAME(levels)(const Job *job, Block block) {
    if (__builtin_expect(has_numbers(job, block), 1))
        return planes_of(NAME(halves)(NAME(affine)(job, LOAD(job->table), block, 1), job->result, 1));
    return planes_of(NAME(halves)(NAME(affine)(job, LOAD(job->table), block, 0), job->result, 0));
}

INLINE Py_ssize_t NAME(narrow)(const Job *job, const uint8_t *row, char *out, Py_ssize_t at,
                               Py_ssize_t stop, Block block, Memory *memory) {
    if (job->result == F32) {
        NAME(Floats) levels = NAME(affine)(job, LOAD(job->table), block, 0);
        for (; at + 16 <= stop; at += 16)
            NAME(store)((float *)out + at, NAME(select)(levels, codes_16(job, row, at)));
        return at;
    }
    if (!memory) return look_up(job, row, (uint16_t *)out, at, stop, NAME(levels)(job, block));
    uint32_t scale = bits_of(block.scale), slot = (scale >> 16) % REMEMBERED;
    if (__builtin_expect(memory->scales[slot] != scale, 0))
        memory->scales[slot] = scale, memory->planes[slot] = NAME(levels)(job, block);
    return look_up(job, row, (uint16_t *)out, at, stop, memory->planes[slot]);
}

INLINE Py_ssize_t NAME(wide)(const Job *job, const uint8_t *row, char *out, Py_ssize_t at,
                             Py_ssize_t stop, Block block, int meaning, int numbers) {
    Py_ssize_t start = at;
    __m128i greatest = _mm_setzero_si128();
    if (meaning == E4M3) block.scale *= 256;
    for (; at + 16 <= stop; at += 16) {
        __m128i codes = codes_16(job, row, at);
        if (meaning == E4M3) greatest = _mm_max_epu8(greatest, _mm_add_epi8(codes, codes));
        NAME(Floats) values = NAME(affine)(job, NAME(values)(job->table, codes, meaning), block, numbers);
        prefetch(row + at);
        prefetch(out + at * (job->result == F32 ? 4 : 2));
        if (job->result == F32) NAME(store)((float *)out + at, values);
        else _mm256_storeu_si256((__m256i *)(out + 2 * at), NAME(halves)(values, job->result, numbers));
    }
    /* A block with E4M3's NaN is left to be done again. */
    return _mm_movemask_epi8(_mm_cmpeq_epi8(greatest, _mm_set1_epi8(-2))) ? start : at;
}

INLINE void NAME(run)(const Job *job, const uint8_t *row, char *out, Py_ssize_t at,
                      Py_ssize_t stop, Block block, Memory *memory) {
    if (job->pairs && job->wide & 1 && at & 1) {
        decode_singly(job->shared, row, out, at, at + 1, block);
        at++;
    }
    if (job->mask <= 15) {
        prefetch(row + (job->pairs ? at / 2 : at));
        at = NAME(narrow)(job, row, out, at, stop, block, memory);
    } else if (job->meaning != TABLE && has_numbers(job, block)) {
        at = NAME(wide)(job, row, out, at, stop, block, job->meaning, 1);
    } else {
        at = NAME(wide)(job, row, out, at, stop, block, TABLE, 0);
    }
    if (__builtin_expect(at < stop, 0)) decode_singly(job->shared, row, out, at, stop, block);
}

/* Each of the next four restates what it has tested, as constants in a copy of the job. The
 * compiler then builds a loop for each usual case, with no choices left inside it. */

INLINE void NAME(walk)(Job job, int pairs, int mask, int meaning, Memory *memory) {
    job.pairs = pairs, job.mask = mask, job.meaning = meaning;
    FOR_EACH_BLOCK(&job, NAME(run)(&job, row, out, start, stop, block, memory))
}

/* Whole blocks of a known width, with a scale alone. */
INLINE void NAME(walk_shortly)(Job job, int pairs, Py_ssize_t wide) {
    Memory memory;
    /* Each slot starts with a scale that belongs in another. */
    for (uint32_t slot = 0; slot < REMEMBERED; slot++) memory.scales[slot] = ~slot << 16;
    job.pairs = pairs, job.zero = job.offset = NULL;
    for (Py_ssize_t r = 0; r < job.rows; r++) {
        const float *scale = job.scale + r / job.tall * job.grid_columns;
        const uint8_t *row = job.data + r * job.stride;
        char *out = job.out + r * job.columns * 2;
        for (Py_ssize_t cell = 0; cell < job.grid_columns; cell++, row += wide / 2, out += wide * 2) {
            prefetch(row);
            NAME(narrow)(&job, row, out, 0, wide, (Block){0, scale[cell], 0}, &memory);
        }
    }
}

INLINE void NAME(walk_plainly)(Job job, int compute, int result) {
    job.compute = compute, job.result = result, job.divide = job.has_post = 0;
    int bare = !job.zero && !job.offset;
    int shortly = bare && result != F32 && job.pairs == LOW_FIRST && job.columns % job.wide == 0;
    if (shortly && job.wide == 16) NAME(walk_shortly)(job, LOW_FIRST, 16);
    else if (shortly && job.wide == 32) NAME(walk_shortly)(job, LOW_FIRST, 32);
    else if (job.pairs == LOW_FIRST) NAME(walk)(job, LOW_FIRST, 15, TABLE, NULL);
    else if (job.pairs) NAME(walk)(job, HIGH_FIRST, 15, TABLE, NULL);
    else if (job.mask <= 15) NAME(walk)(job, SINGLE, job.mask & 15, TABLE, NULL);
    else if (bare && job.meaning == SIGNED) job.zero = job.offset = NULL, NAME(walk)(job, SINGLE, 255, SIGNED, NULL);
    else if (bare && job.meaning == E4M3) job.zero = job.offset = NULL, NAME(walk)(job, SINGLE, 255, E4M3, NULL);
    else NAME(walk)(job, SINGLE, job.mask, job.meaning, NULL);
}

__attribute__((target(TARGET))) static void NAME(decode)(const Job *shared) {
    Job job = *shared;
    /* E4M3's short cut moves a factor into the scale, which has to be the first step. */
    if (job.meaning == E4M3 && (job.zero || job.divide)) job.meaning = TABLE;
    job.tame = is_tame(shared->table, job.meaning == TABLE ? job.mask + 1 : 0, shared);
    int plain = !job.divide && !job.has_post;
    if (plain && job.compute == BF16 && job.result == BF16) NAME(walk_plainly)(job, BF16, BF16);
    else if (plain && job.compute == F16 && job.result == F16) NAME(walk_plainly)(job, F16, F16);
    else if (plain && job.compute == F32 && job.result == BF16) NAME(walk_plainly)(job, F32, BF16);
    else if (plain && job.compute == F32) NAME(walk_plainly)(job, F32, job.result);
    else NAME(walk)(job, job.pairs, job.mask, job.meaning, NULL);
}

#undef TARGET
#undef NAME
#undef LOAD
#undef APPLY
