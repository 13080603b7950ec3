// Attention over pages of 16-bit integers (see layout.h). An x86 core multiplies twice as many of those as of floats.
// Every operand is scaled so that its 32-bit sums cannot overflow, and those sums are exact in any order.
#pragma once

// Two vectors of this length have a dot product below 2^31, even after rounding has lengthened them.
constexpr float LONGEST_LEVELS = 46000, HIGHEST_LEVEL = 32700;

constexpr int PAIR_QUERIES = LANES == 16 ? 12 : 6;  // queries; with AVX2 their sums take 12 of the 16 registers

// The step in which `x` fits HIGHEST_LEVEL, and with `by_norm` LONGEST_LEVELS too. NaN or infinite if any of `x` is.
INLINE float int16_step(const float* x, int count, bool by_norm) {
    int32_t peak = 0;  // as integers, NaN is the greatest
    for (int i = 0; i < count; ++i) peak = greater(peak, load<int32_t>(x + i) & 0x7fffffff);
    const float step = load<float>(&peak) / HIGHEST_LEVEL;
    return by_norm ? greater(step, __builtin_sqrtf(moment<true>(x, count) * count) / LONGEST_LEVELS) : step;
}

INLINE float inverse_of(float step) { return step > 1e-30f ? 1 / step : 0; }

INLINE uint16_t nearest_int16(float x) {
    const float shifted = x + ROUNDER;
    return uint16_t(load<uint32_t>(&shifted));
}

// A step as bfloat16, rounded up so that what fitted still fits.
INLINE uint32_t short_step(float step) { return (lesser(load<uint32_t>(&step), 0x7fc00000u) + 0xffff) >> 16; }

void store_int16(uint8_t* head, int slot, const float* key, const float* value, int dim) {
    const size_t padded = round_up(dim, PAD);
    const uint32_t key_bits = short_step(int16_step(key, dim, true)) << 16;
    const uint32_t value_bits = short_step(int16_step(value, dim, false)) << 16;
    const float per_key = inverse_of(load<float>(&key_bits)), per_value = inverse_of(load<float>(&value_bits));
    uint8_t* keys = head + (slot / STRIP * padded / 2 * STRIP + slot % STRIP) * 4;
    uint8_t* values = head + 2 * PAGE * padded + slot / 2 * STRIP * 4 + slot % 2 * 2;
    for (int first = 0; first < dim; first += PAD) {
        float k[PAD] = {}, v[PAD] = {};
        uint16_t levels[PAD];
        __builtin_memcpy(k, key + first, lesser(PAD, dim - first) * sizeof(float));
        __builtin_memcpy(v, value + first, lesser(PAD, dim - first) * sizeof(float));
        for (int i = 0; i < PAD; ++i) levels[i] = nearest_int16(k[i] * per_key);
        for (int i = 0; i < PAD && first == 0; ++i) {
            const int bit = (i % 2 ? value_bits : key_bits) >> (16 + i / 2) & 1;
            levels[i] = uint16_t(2 * nearest_int16((k[i] * per_key - bit) / 2) + bit);
        }
        for (int i = 0; i < PAD; i += 2) store(keys + (first + i) * STRIP * 2, load<uint32_t>(levels + i));
        for (int i = 0; i < PAD; ++i) levels[i] = nearest_int16(v[i] * per_value);
        for (int i = 0; i < PAD; ++i) store(values + (first + i) / STRIP * PAGE * STRIP * 2 + i % STRIP * 4, levels[i]);
    }
}

void round_queries(const float* queries, int count, int dim, uint8_t* rounded) {
    for (int q = 0; q < count; ++q, queries += dim) {
        const float step = int16_step(queries, dim, true), inverse = inverse_of(step);
        store(rounded + 4 * q, step);
        for (int d = 0; d < dim; d += 2) {
            const uint32_t second = d + 1 < dim ? nearest_int16(queries[d + 1] * inverse) : 0;
            store(rounded + 4 * ((1 + d / 2) * QUERY_TILE + q), nearest_int16(queries[d] * inverse) | second << 16);
        }
    }
}

// Queries by P vectors of outputs, over the pairs [first, last). A query's result is its sum times its factor.
struct PairTile {
    PackedFloats<Type::F32> pairs;  // only moved, so their 32 bits may be anything
    const uint8_t* in;
    const float* factors;
    float* out;
    size_t out_stride;
    int first, last;
};

// Query t's pair c is the word `t * BY_QUERY + c * BY_PAIR` of `in`.
template <int T, int P, int BY_QUERY, int BY_PAIR>
__attribute__((noinline)) void run_pairs(const PairTile& tile, int q) {
    vu sums[T][P] = {};
    const uint8_t* in = tile.in + 4 * (q * BY_QUERY + tile.first * BY_PAIR);
    const PackedFloats<Type::F32> pairs = tile.pairs;
    for (size_t pair = tile.first, last = tile.last; pair < last; ++pair, in += 4 * BY_PAIR) {
        // Into L2, and far ahead: a decoding step meets each page cold, and its memory has no huge pages.
        UNROLL for (int p = 0; p < P; ++p) __builtin_prefetch(pairs.strip[p] + pair * INT16_PLANE + 4096, 0, 1);
        vu w[P];
        UNROLL for (int p = 0; p < P; ++p) w[p] = (vu)pairs.at(pair, p);
        UNROLL for (int t = 0; t < T; ++t) {
            const vu a = splat_word(in + 4 * t * BY_QUERY);
            UNROLL for (int p = 0; p < P; ++p) add_int16_pairs(sums[t][p], w[p], a);
        }
    }
    UNROLL for (int t = 0; t < T; ++t) {
        float* const out = tile.out + (q + t) * tile.out_stride;
        UNROLL for (int p = 0; p < P; ++p) store(out + p * LANES, to_float((vi)sums[t][p]) * tile.factors[q + t]);
    }
}

// Covers the queries [first, count), with the largest tiles that fit.
template <int P, int BY_QUERY, int BY_PAIR, int T = PAIR_QUERIES>
INLINE void cover(const PairTile& tile, int count, int first = 0) {
    for (; first + T <= count; first += T) run_pairs<T, P, BY_QUERY, BY_PAIR>(tile, first);
    if constexpr (T > 1) cover<P, BY_QUERY, BY_PAIR, T == 12 ? 8 : T == 8 || T == 6 ? 4 : T - 1>(tile, count, first);
}

void attend_int16(const PageCall& call) {
    const auto [low, high] = slots_seen(call);
    const size_t padded = round_up(call.dim, PAD), stride = partial_floats(call.dim), key_strip = 2 * STRIP * padded;
    const uint8_t* queries = static_cast<const uint8_t*>(call.queries);
    alignas(64) float scores[QUERY_TILE][PAGE];
    if (low >= 2 * LANES || high <= PAGE - 2 * LANES) __builtin_memset(scores, 0, call.count * sizeof *scores);
    for (int slot = low / (2 * LANES) * (2 * LANES); slot < high; slot += 2 * LANES) {
        const PairTile tile{{call.head, key_strip, slot}, queries + 4 * QUERY_TILE,
                            static_cast<const float*>(call.queries), scores[0] + slot, PAGE, 0, (call.dim + 1) / 2};
        cover<2, 1, QUERY_TILE>(tile, call.count);
    }

    vf key_steps[PAGE_VECTORS], value_steps[PAGE_VECTORS];
    for (int i = 0; i < PAGE_VECTORS; ++i) {
        const uint8_t* pairs = call.head + i * LANES / STRIP * key_strip + i * LANES % STRIP * 4;
        vu both{};
        UNROLL for (int j = 0; j < 16; ++j) both |= (load<vu>(pairs + j * STRIP * 4) & 0x00010001) << j;
        key_steps[i] = (vf)(both << 16), value_steps[i] = (vf)(both & 0xffff0000);
    }

    alignas(64) int16_t levels[QUERY_TILE][PAGE];
    float factors[QUERY_TILE];
    for (int q = 0; q < call.count; ++q) {
        vf weights[PAGE_VECTORS], sum{};
        UNROLL for (int i = 0; i < PAGE_VECTORS; ++i) weights[i] = load<vf>(scores[q] + i * LANES) * key_steps[i];
        weigh(weights, call.low[q], call.high[q], call.cap, call.partials + q * stride + padded);
        const bool masked = call.low[q] > 0 || call.high[q] < PAGE;
        UNROLL for (int i = 0; i < PAGE_VECTORS; ++i) {
            weights[i] *= value_steps[i];
            if (masked) weights[i] = select(is_within(i, call.low[q], call.high[q]), weights[i], vf{});
            sum += weights[i];
        }
        factors[q] = sum_lanes(sum) * (1 / HIGHEST_LEVEL);
        const float inverse = inverse_of(factors[q]);
        UNROLL for (int i = 0; i < PAGE_VECTORS; ++i) {
            using words = int16_t __attribute__((vector_size(2 * LANES)));
            const vi rounded = (vi)fma(weights[i], splat(inverse), splat(ROUNDER));
            store(levels[q] + i * LANES, __builtin_convertvector(rounded, words));
        }
    }

    for (int d = 0; d < call.dim; d += 2 * LANES) {
        const PairTile tile{{call.head + 2 * PAGE * padded, 2 * STRIP * PAGE, d}, reinterpret_cast<uint8_t*>(levels),
                            factors, call.partials + d, stride, low / 2, (high + 1) / 2};
        d + LANES < call.dim ? cover<2, PAGE / 2, 1>(tile, call.count) : cover<1, PAGE / 2, 1>(tile, call.count);
    }
}
