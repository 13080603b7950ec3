// Functions of single rows.
#pragma once

// Runs over the padding too, whose contents never reach a result.
template <class Function> INLINE void map(float* out, const float* x, int width, Function function) {
    for (int i = 0; i < width; i += LANES) store(out + i, function(load<vf>(x + i), i));
}

// The sum of `x - centre`, or of its squares.
template <bool SQUARES> INLINE float moment(const float* x, int width, float centre = 0) {
    vf sums[2] = {};
    int i = 0;
    for (; i + 2 * LANES <= width; i += 2 * LANES) {
        UNROLL for (int k = 0; k < 2; ++k) {
            const vf v = load<vf>(x + i + k * LANES) - centre;
            sums[k] = SQUARES ? fma(v, v, sums[k]) : sums[k] + v;
        }
    }
    float sum = sum_lanes(sums[0] + sums[1]);
    for (; i < width; ++i) sum += SQUARES ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
    return sum / width;
}

INLINE void rms_norm(float* __restrict out, const float* x, const float* gain, int width, float epsilon) {
    const float mean_square = moment<true>(x, width);
    // An overflowed square must become NaN, which is reported, and not a row of zeros.
    const float factor = 1 / __builtin_sqrtf(mean_square + epsilon) + 0 * mean_square;
    for (int i = 0; i < width; ++i) out[i] = x[i] * factor * gain[i];
}

INLINE void rotate(float* __restrict out, const float* x, const float* turns, int half) {
    for (int i = 0; i < half; ++i) out[i] = x[i] * turns[i] - x[half + i] * turns[half + i];
    for (int i = 0; i < half; ++i) out[half + i] = x[half + i] * turns[i] + x[i] * turns[half + i];
}

// Rounds 32 floats to [-127, 127] and returns their scale, which is NaN if any of them is not finite.
INLINE float round_block(vi (&levels)[32 / LANES], const float* x) {
    vi peaks{};  // as integers, among which NaN is the greatest
    UNROLL for (int i = 0; i < 32; i += LANES) peaks = greater(peaks, load<vi>(x + i) & 0x7fffffff);
    const int32_t bits = reduce<int32_t, LANES>(&peaks, GREATER);
    const float greatest = load<float>(&bits) + 0 * load<float>(&bits);
    const float inverse = greatest > 1e-30f ? 127 / greatest : 0;
    UNROLL for (int i = 0; i < 32 / LANES; ++i) {
        levels[i] = (vi)((vu)(load<vf>(x + i * LANES) * inverse + ROUNDER) << 24) >> 24;
    }
    return greatest / 127;
}

INLINE void quantise(Quantised& out, const float* x) {
    vi levels[32 / LANES];
    out.scale = round_block(levels, x);
#if defined(TARGET_AVX512)
    UNROLL for (int i = 0; i < 2; ++i) store(out.q + 16 * i, _mm512_cvtepi32_epi8((__m512i)levels[i]));
#else
    int32_t numbers[32];
    __builtin_memcpy(numbers, levels, sizeof numbers);
    for (int i = 0; i < 32; ++i) out.q[i] = int8_t(numbers[i]);
#endif
    // By half of the block, the sums of the columns that share a 16-bit lane.
    const auto half_sums = [&](int half) {
        vi sums{};
        UNROLL for (int i = 0; i < 16 / LANES; ++i) sums += levels[half * 16 / LANES + i];
        return reduce<int32_t, LANES, 4>(&sums, SUM);
    };
    const auto first = half_sums(0), all = first + half_sums(1);
    out.total = out.scale * float(all[0] + all[1] + all[2] + all[3]);
    out.lead = pack_lead(-16 * (all[0] + all[1]), -16 * (all[2] + all[3]));
    out.half_lead = pack_lead(-32 * (first[0] + first[1]), -32 * (first[2] + first[3]));
}

void row(const RowCall& call, void* result, const float* x, const float* y) {
    float* out = static_cast<float*>(result);
    const int width = call.width, group = call.group;
    const float a = call.a, b = call.b;
    const auto scale = [&](float factor) { map(out, x, width, [=](vf v, int) { return v * factor; }); };
    switch (call.function) {
        case RowFunction::Add:
            return map(out, x, width, [=](vf v, int i) { return v + load<vf>(y + i); });
        case RowFunction::Multiply:
            return map(out, x, width, [=](vf v, int i) { return v * load<vf>(y + i); });
        case RowFunction::MultiplyByFirst:
            return scale(y[0]);
        case RowFunction::Scale:
            return scale(a);
        case RowFunction::Clamp:
            return map(out, x, width, [=](vf v, int) { return select(v < a, splat(a), select(v > b, splat(b), v)); });
        case RowFunction::Tanh:
            return map(out, x, width, [](vf v, int) { return tanh(v); });
        case RowFunction::Gelu:  // (1 + tanh z) / 2 is the sigmoid of 2z
            return map(out, x, width, [](vf v, int) {
                return v / (1.0f + exp(v * fma(v * v, splat(-1.5957691216f * 0.044715f), splat(-1.5957691216f))));
            });
        case RowFunction::Silu:
            return map(out, x, width, [](vf v, int) { return v / (1.0f + exp(-v)); });
        case RowFunction::Centre: {
            const float mean = moment<false>(x, width);
            return map(out, x, width, [=](vf v, int) { return v - mean; });
        }
        case RowFunction::Sparsify: {
            const float mean = moment<false>(x, width);
            const float cutoff = mean + a * __builtin_sqrtf(moment<true>(x, width, mean));
            return map(out, x, width, [=](vf v, int) { return select(v < cutoff, vf{}, v - cutoff); });
        }
        case RowFunction::RmsNorm:
            for (int i = 0; i < width; i += group) rms_norm(out + i, x + i, y, group, a);
            return;
        case RowFunction::MatchMagnitude:
            return scale(__builtin_sqrtf(moment<true>(y, width) / greater(moment<true>(x, width), a)));
        case RowFunction::Rope:
            for (int i = 0; i < width; i += group) rotate(out + i, x + i, y + i % call.y_width, group / 2);
            return;
        case RowFunction::RoundToInt16:
            return round_row_to_int16(static_cast<uint8_t*>(result), x, width);
        case RowFunction::Quantise:
            for (int i = 0; i < width; i += 32) quantise(static_cast<Quantised*>(result)[i / 32], x + i);
            return;
    }
}
