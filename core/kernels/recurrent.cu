// Single steps: a thread takes one unit.

struct Step {
    Cell cell;
    u64 batch, hidden;
    Indexed input_gates, hidden_gates, state;
    // h and c, which the backward pass reads as their gradients.
    Indexed next[2];
    Indexed dinput, dhidden, dstate;
    u64 accumulates;

    DEVICE Sums terms(const Indexed &operand, u64 sample, u64 unit) const {
        Sums all = {};
        EACH_BELOW(gate, cell.gates()) all.at[gate] = operand.row(sample).get(gate * hidden + unit);
        return all;
    }
};

KERNEL(cell, Step) {
    for (u64 index = thread_number(); index < a.batch * a.hidden; index += thread_count()) {
        const u64 sample = index / a.hidden, unit = index % a.hidden;
        const Sums input = a.terms(a.input_gates, sample, unit);
        T h = read(a.state.row(sample), unit), c = h;
        a.cell.advance(a.cell.add(input, a.terms(a.hidden_gates, sample, unit)), h, c);
        write(a.next[0].row(sample), unit, h);
        write(a.next[1].row(sample), unit, c);
    }
}

KERNEL(cell_backward, Step) {
    const Cell cell = a.cell;
    for (u64 index = thread_number(); index < a.batch * a.hidden; index += thread_count()) {
        const u64 sample = index / a.hidden, unit = index % a.hidden;
        const Sums input = a.terms(a.input_gates, sample, unit);
        const Sums hidden = a.terms(a.hidden_gates, sample, unit);
        const Reached reached =
            cell.retreat(cell.add(input, hidden), read(a.state.row(sample), unit),
                         read(a.next[0].row(sample), unit), read(a.next[1].row(sample), unit));
        const T of_input = cell.is_relevance ? input.at[2] : T(1);
        const T of_hidden = cell.is_relevance ? hidden.at[2] : T(1);
        EACH_BELOW(gate, cell.passed_gates()) {
            const u64 column = gate * a.hidden + unit;
            write(a.dinput.row(sample), column, of_input * reached.sums.at[gate], a.accumulates);
            write(a.dhidden.row(sample), column, of_hidden * cell.of_hidden(reached.sums, gate),
                  a.accumulates);
        }
        write(a.dstate.row(sample), unit, reached.state, a.accumulates);
    }
}

DEVICE u64 length_of(const Indexed &lengths, u64 sample, u64 steps, Fault *fault) {
    const u64 given = lengths ? lengths.row().get<u64>(sample) : steps;
    if (given > steps) fault->raise(Fault::LENGTH, given, steps, lengths.dtype == U64);
    return lesser(given, steps);
}

struct Pick {
    u64 batch, length, channels, forward, inverse;
    Indexed steps, lengths, picked;
    Fault *fault;
};

KERNEL(last_steps, Pick) {
    for (u64 index = thread_number(); index < a.batch * a.channels; index += thread_count()) {
        const u64 sample = index / a.channels, channel = index % a.channels;
        const u64 length = length_of(a.lengths, sample, a.length, a.fault);
        if (length == 0) continue;
        const Strip step = a.steps.row(sample, channel < a.forward ? length - 1 : 0);
        const Strip picked = a.picked.row(sample);
        (a.inverse ? step : picked).set(channel, (a.inverse ? picked : step).get(channel));
    }
}

KERNEL(clear_padding, Pick) {
    const u64 count = a.batch * a.length * a.channels;
    for (u64 index = thread_number(); index < count; index += thread_count()) {
        const u64 row = index / a.channels, sample = row / a.length, step = row % a.length;
        if (step >= length_of(a.lengths, sample, a.length, a.fault))
            a.steps.row(sample, step).set(index % a.channels, T(0));
    }
}

// Sequences: a block multiplies what the phase before left on a board with the weights, for a tile
// of samples and units, and each thread then takes one of them through the cell. A block that has
// all units of its samples runs all phases in one launch; otherwise a launch is one phase.

enum { UNITS = 32, SAMPLES = BLOCK / UNITS };

struct Sweep {
    Cell cell;
    u64 batch, length, hidden, reverse;
    u64 first_phase, end_phase, units_per_block;
    // (hidden, gates * hidden) forward, and (gates * hidden, hidden) backward.
    const T *weights;
    // Two that take turns, each (tiles of samples, depth, SAMPLES).
    T *boards;
    // h and c or what has reached them, each (batch, hidden).
    T *states;
    Indexed lengths, bias, saved;
    // Forward the projected input and y; backward dy and the sums' gradients.
    Indexed input, output;
    // The states with which the sweep starts and ends.
    Indexed start[2], end[2];
    u64 accumulates;
    Fault *fault;

    DEVICE u64 tiles() const { return divide_up(batch, SAMPLES); }
    DEVICE T &state(u32 which, u64 sample, u64 unit) const {
        return states[(which * batch + sample) * hidden + unit];
    }
    DEVICE T *board(u64 phase, u64 tile, u64 depth) const {
        return boards + (phase % 2 * tiles() + tile) * depth * SAMPLES;
    }

    template <class Visit> DEVICE void for_phases(Visit visit) const {
        const u64 across = divide_up(hidden, units_per_block);
        for (u64 task = blockIdx.x; task < tiles() * across; task += gridDim.x) {
            const u64 tile = task / across, first = task % across * units_per_block;
            const u64 sample = tile * SAMPLES + threadIdx.x / UNITS;
            const u64 steps = sample < batch ? length_of(lengths, sample, length, fault) : 0;
            for (u64 phase = first_phase; phase < end_phase; phase++) {
                for (u64 unit = first; unit < lesser(first + units_per_block, hidden);
                     unit += UNITS)
                    visit(phase, sample, steps, unit + threadIdx.x % UNITS);
                __syncthreads();
            }
        }
    }
};

// Each row of threads takes a slice of the depth for all samples, so that a weight is read once.
// The slices are then added in their order.
template <u32 MOST>
DEVICE Sums multiply(const Sweep &a, const T *board, u64 depth, u32 gates, u64 unit) {
    __shared__ T slices[SAMPLES][SAMPLES][UNITS];
    const u32 own = threadIdx.x / UNITS, lane = threadIdx.x % UNITS;
    T parts[MOST][SAMPLES] = {};
    _Pragma("unroll 4") for (u64 k = own; k < (unit < a.hidden ? depth : 0); k += SAMPLES) {
        const Run<T, SAMPLES> x = *(const Run<T, SAMPLES> *)(board + k * SAMPLES);
        UNROLL for (u32 gate = 0; gate < MOST; gate++) {
            const T weight = gate < gates ? a.weights[(k * gates + gate) * a.hidden + unit] : T(0);
            UNROLL for (u32 i = 0; i < SAMPLES; i++) parts[gate][i] += weight * x.at[i];
        }
    }
    Sums totals = {};
    UNROLL for (u32 gate = 0; gate < MOST; gate++) {
        if (gate >= gates) break;
        UNROLL for (u32 i = 0; i < SAMPLES; i++) slices[own][i][lane] = parts[gate][i];
        __syncthreads();
        UNROLL for (u32 slice = 0; slice < SAMPLES; slice++) totals.at[gate] +=
            slices[slice][own][lane];
        __syncthreads();
    }
    return totals;
}

// Phase 0 loads the initial state, and each later one takes a step.
KERNEL(sweep, Sweep) {
    const Cell cell = a.cell;
    a.for_phases([&](u64 phase, u64 sample, u64 steps, u64 unit) {
        const u64 tile = sample / SAMPLES, time = a.reverse ? a.length - phase : phase - 1;
        const bool exists = sample < a.batch && unit < a.hidden;
        const bool runs = exists && phase > 0 && time < steps;
        T h = 0, c = 0;
        if (exists) {
            h = phase > 0 ? a.state(0, sample, unit) : read(a.start[0].row(sample), unit);
            c = phase > 0 ? a.state(1, sample, unit) : read(a.start[1].row(sample), unit);
        }
        if (phase > 0) {
            // Asked for before the product, behind which they arrive.
            Sums input = {}, bias = {};
            EACH_BELOW(gate, runs ? cell.gates() : 0) {
                input.at[gate] = a.input.row(sample, time).get(gate * a.hidden + unit);
                bias.at[gate] = read(a.bias.row(), gate * a.hidden + unit);
            }
            Sums hidden = multiply<MAX_SUMS>(a, a.board(phase - 1, tile, a.hidden), a.hidden,
                                             cell.gates(), unit);
            UNROLL for (u32 gate = 0; gate < MAX_SUMS; gate++) hidden.at[gate] += bias.at[gate];
            const Sums sums = cell.add(input, hidden);
            if (exists && a.saved) {
                const Strip saved = a.saved.row(sample, time);
                EACH_BELOW(index, cell.sums())
                saved.set(index * a.hidden + unit, runs ? sums.at[index] : T(0));
                saved.set(cell.sums() * a.hidden + unit, runs ? h : T(0));
                if (cell.kind == LSTM) saved.set(5 * a.hidden + unit, runs ? c : T(0));
            }
            if (runs) cell.advance(sums, h, c);
            if (exists) write(a.output.row(sample, time), unit, runs ? h : T(0));
        }
        if (unit < a.hidden) a.board(phase, tile, a.hidden)[unit * SAMPLES + sample % SAMPLES] = h;
        if (!exists) return;
        a.state(0, sample, unit) = h;
        a.state(1, sample, unit) = c;
        if (phase < a.length) return;
        write(a.end[0].row(sample), unit, h);
        write(a.end[1].row(sample), unit, c);
    });
}

// A phase finishes the product of the step before and takes the next one, if there is one.
KERNEL(sweep_back, Sweep) {
    const Cell cell = a.cell;
    const u64 depth = cell.passed_gates() * a.hidden;
    a.for_phases([&](u64 phase, u64 sample, u64 steps, u64 unit) {
        const u64 tile = sample / SAMPLES, time = a.reverse ? phase : a.length - 1 - phase;
        const bool exists = sample < a.batch && unit < a.hidden;
        const bool runs = exists && phase < a.length && time < steps;
        T dh = 0, dc = 0, dy = 0, state = 0;
        Sums sums = {};
        if (exists) {
            dh = phase > 0 ? a.state(0, sample, unit) : read(a.start[0].row(sample), unit);
            dc = phase > 0 ? a.state(1, sample, unit) : read(a.start[1].row(sample), unit);
        }
        if (runs) {
            const Strip saved = a.saved.row(sample, time);
            EACH_BELOW(index, cell.sums()) sums.at[index] = saved.get(index * a.hidden + unit);
            state = saved.get((cell.sums() + (cell.kind == LSTM)) * a.hidden + unit);
            dy = read(a.input.row(sample, time), unit);
        }
        if (phase > 0) {
            const u64 before = a.reverse ? time - 1 : time + 1;
            const T product = multiply<1>(a, a.board(phase - 1, tile, depth), depth, 1, unit).at[0];
            if (exists && before < steps) {
                const u64 column = cell.sums() * a.hidden + unit;
                dh +=
                    cell.is_relevance ? product * a.saved.row(sample, before).get(column) : product;
            }
        }
        Reached reached = {};
        if (runs) {
            reached = cell.retreat(sums, state, dh + dy, dc);
            dh = cell.kind == GRU ? reached.state : T(0);
            dc = reached.state;
        }
        EACH_BELOW(gate, unit < a.hidden ? cell.passed_gates() : 0) {
            const u64 place = (gate * a.hidden + unit) * SAMPLES + sample % SAMPLES;
            a.board(phase, tile, depth)[place] = cell.of_hidden(reached.sums, gate);
        }
        if (!exists) return;
        a.state(0, sample, unit) = dh;
        a.state(1, sample, unit) = dc;
        if (phase == a.length) {
            write(a.end[0].row(sample), unit, dh, a.accumulates);
            return write(a.end[1].row(sample), unit, dc, a.accumulates);
        }
        EACH_BELOW(index, cell.is_relevance ? 1 : cell.sums())
        a.output.row(sample, time).set(index * a.hidden + unit, reached.sums.at[index]);
    });
}
