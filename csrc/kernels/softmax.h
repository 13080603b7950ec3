// The softmax of attention, a page at a time. A query's partial result for a page depends only on its own key range,
// and partials are merged in page order, so the bits are the same whether pages go in turn or over threads.
#pragma once

constexpr int PAGE_VECTORS = PAGE / LANES;

struct Slots {
    int low, high;
};

// From the first slot that any query sees to the last.
INLINE Slots slots_seen(const PageCall& call) {
    Slots seen{PAGE, 0};
    for (int q = 0; q < call.count; ++q) {
        if (call.low[q] < call.high[q]) seen = {lesser(seen.low, call.low[q]), greater(seen.high, call.high[q])};
    }
    return seen;
}

INLINE vi is_within(int vector, int low, int high) {
    vi slots;
    UNROLL for (int i = 0; i < LANES; ++i) slots[i] = vector * LANES + i;
    return (slots >= low) & (slots < high);
}

// Turns the scores of slots [low, high) into weights, zeroes the others, and notes the greatest score and the sum.
INLINE void weigh(vf (&scores)[PAGE_VECTORS], int low, int high, float cap, float* statistics) {
    constexpr float NOTHING = -__builtin_inff();
    vf peak = splat(NOTHING), sum{};
    const bool masked = low > 0 || high < PAGE;
    UNROLL for (int i = 0; i < PAGE_VECTORS; ++i) {
        if (cap != 0) scores[i] = cap * tanh(scores[i] / cap);
        if (masked) scores[i] = select(is_within(i, low, high), scores[i], splat(NOTHING));
        peak = greater(peak, scores[i]);
    }
    const float greatest = low < high ? max_lanes(peak) : 0;
    UNROLL for (int i = 0; i < PAGE_VECTORS; ++i) sum += scores[i] = exp(scores[i] - greatest);
    statistics[0] = greatest;
    statistics[1] = sum_lanes(sum);
}

// A sum of weights of zero marks a partial, or a total, that has seen no key.
void merge(float* total, const float* partial, int dim) {
    const size_t padded = round_up(dim, PAD);
    const float* theirs = partial + padded;
    float* ours = total + padded;
    if (theirs[1] == 0) return;
    if (ours[1] == 0) {
        __builtin_memcpy(total, partial, partial_floats(dim) * sizeof(float));
        return;
    }
    const bool rises = theirs[0] > ours[0];
    const float shrink = exp(splat(-__builtin_fabsf(theirs[0] - ours[0])))[0];
    const float *lower = rises ? total : partial, *higher = rises ? partial : total;
    for (int d = 0; d < dim; d += LANES) {
        store(total + d, fma(load<vf>(lower + d), splat(shrink), load<vf>(higher + d)));
    }
    ours[1] = lower[padded + 1] * shrink + higher[padded + 1];
    ours[0] = higher[padded];
}
