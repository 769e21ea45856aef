// What lies between the batched products of retention. Staged rows are (batch, heads, steps), with
// the steps in the order in which they are taken, and padded to whole chunks.

struct Retain {
    u64 batch, length, heads, keys, values;
    u64 chunk, chunks, adjoint;
    Indexed q, k, v, initial, out, last;
    T *staged_q, *staged_k, *faded_k, *staged_v, *scores, *states, *within, *carried;
    u64 accumulates;
    f64 decays[64];

    DEVICE u64 steps() const { return chunks * chunk; }
    DEVICE u64 rows() const { return batch * heads * steps(); }
    DEVICE u64 lag() const { return !adjoint; }
    DEVICE u64 chunk_length(u64 number) const { return lesser(length - number * chunk, chunk); }

    // Absent in the padding.
    DEVICE Strip at_row(const Indexed &operand, u64 row) const {
        const u64 step = row % steps(), pair = row / steps();
        if (step >= length) return {};
        return operand.row(pair / heads, adjoint ? length - 1 - step : step, pair % heads);
    }
};

DEVICE T power(f64 base, u64 exponent) {
    f64 result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return T(result);
}

// Keys also go in as they count at the end of their chunk.
KERNEL(stage, Retain) {
    const u64 width = greater(a.keys, a.values);
    for (u64 index = thread_number(); index < a.rows() * width; index += thread_count()) {
        const u64 row = index / width, channel = index % width, step = row % a.steps();
        if (channel < a.values)
            a.staged_v[row * a.values + channel] = read(a.at_row(a.v, row), channel);
        if (channel >= a.keys) continue;
        const u64 place = row * a.keys + channel;
        const u64 age = a.chunk_length(step / a.chunk) - step % a.chunk - a.lag();
        const T key = read(a.at_row(a.k, row), channel);
        a.staged_q[place] = read(a.at_row(a.q, row), channel);
        a.staged_k[place] = key;
        a.faded_k[place] =
            step < a.length ? key * power(a.decays[row / a.steps() % a.heads], age) : T(0);
    }
}

// Replaces what each chunk adds to the state by the state before it.
KERNEL(carry, Retain) {
    const u64 size = a.keys * a.values;
    for (u64 index = thread_number(); index < a.batch * a.heads * size; index += thread_count()) {
        const u64 pair = index / size, key = index % size / a.values, value = index % a.values;
        const u64 sample = pair / a.heads, head = pair % a.heads;
        const T whole = power(a.decays[head], a.chunk);
        T state = read(a.initial.row(sample, head, key), value);
        for (u64 number = 0; number < a.chunks; number++) {
            T &slot = a.states[(pair * a.chunks + number) * size + index % size];
            const T added = slot;
            slot = state;
            state = added + state * (number + 1 < a.chunks
                                         ? whole
                                         : power(a.decays[head], a.chunk_length(number)));
        }
        write(a.last.row(sample, head, key), value, state, a.accumulates);
    }
}

KERNEL(finish, Retain) {
    for (u64 index = thread_number(); index < a.rows() * a.values; index += thread_count()) {
        const u64 row = index / a.values, channel = index % a.values, place = row % a.chunk;
        T within = a.within[index];
        // A later step's score is 0, which in the product has not stopped a NaN.
        if (within - within != 0) {
            within = 0;
            for (u64 earlier = 0; earlier <= place; earlier++)
                within += a.scores[row * a.chunk + earlier] *
                          a.staged_v[index - (place - earlier) * a.values];
        }
        const T weight = power(a.decays[row / a.steps() % a.heads], place + a.lag());
        write(a.at_row(a.out, row), channel, within + weight * a.carried[index], a.accumulates);
    }
}

// The rows of a head are squares on top of one another.
struct Scores {
    u64 batch, heads, rows, side;
    Indexed scores;
    f64 decays[64];
};

KERNEL(decay_scores, Scores) {
    const u64 count = a.batch * a.heads * a.rows * a.side;
    for (u64 index = thread_number(); index < count; index += thread_count()) {
        const u64 earlier = index % a.side, row = index / a.side % a.rows,
                  pair = index / a.side / a.rows;
        const u64 later = row % a.side, head = pair % a.heads;
        const Strip scores = a.scores.row(pair / a.heads, head, row);
        scores.set(earlier, earlier > later
                                ? T(0)
                                : scores.get(earlier) * power(a.decays[head], later - earlier));
    }
}
