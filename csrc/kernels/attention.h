// Attention over one page in float arithmetic, whether its keys and values are floats or scaled bytes.
#pragma once

// 8-bit keys (a lane owns a token) or values (a lane owns a dimension), from row `row` of their strips on.
template <bool KEYS> struct ScaledBytes : PanelPair {
    const float* scales;  // [dim / 32][PAGE]
    int row;

    INLINE ScaledBytes(const uint8_t* data, size_t strip_bytes, int row, const float* scales)
        : PanelPair(data, strip_bytes, row), scales(scales), row(row) {}

    INLINE vf at(size_t column, int p) const {
        const vf levels = to_float(load_i8(strip[p] + column * STRIP + lane[p]));
        if (KEYS) return levels * load<vf>(scales + column / 32 * PAGE + row + p * LANES);
        return levels * scales[row / 32 * PAGE + column];
    }
    INLINE void fetch(size_t column) const { prefetch<STRIP>(column * STRIP); }
};

void store_kv(KvType type, uint8_t* head, int slot, const float* key, const float* value, int dim) {
    if (type == KvType::I16) return store_int16(head, slot, key, value, dim);
    const size_t padded = round_up(dim, PAD), half = PAGE * padded;
    const auto key_at = [=](int d) { return (slot / STRIP * padded + d) * STRIP + slot % STRIP; };
    const auto value_at = [=](int d) { return half + (d / STRIP * PAGE + slot) * STRIP + d % STRIP; };
    if (type == KvType::F16) {
        uint16_t* out = reinterpret_cast<uint16_t*>(head);
        for (int d = 0; d < dim; ++d) out[key_at(d)] = to_f16(key[d]);
        for (int d = 0; d < dim; ++d) out[value_at(d)] = to_f16(value[d]);
        return;
    }
    if (type == KvType::F32) {
        float* out = reinterpret_cast<float*>(head);
        for (int d = 0; d < dim; ++d) out[key_at(d)] = key[d], out[value_at(d)] = value[d];
        return;
    }
    float* scales = reinterpret_cast<float*>(head + 2 * half);
    const auto store_rounded = [&](const float* from, float* scales, auto at) {
        for (int first = 0; first < dim; first += 32) {
            float block[32] = {};
            vi levels[32 / LANES];
            __builtin_memcpy(block, from + first, lesser(32, dim - first) * sizeof(float));
            scales[first / 32 * PAGE + slot] = round_block(levels, block);
            for (int i = 0; i < 32; ++i) head[at(first + i)] = uint8_t(levels[i / LANES][i % LANES]);
        }
    };
    store_rounded(key, scales, key_at);
    store_rounded(value, scales + half / 32, value_at);
}

template <class Keys, class Values> INLINE void attend_with(const PageCall& call, Keys keys, Values values) {
    const auto [low, high] = slots_seen(call);
    alignas(64) float scores[QUERY_TILE][PAGE];
    const size_t stride = partial_floats(call.dim);
    const auto bytes = [](const void* floats) { return static_cast<uint8_t*>(const_cast<void*>(floats)); };

    if (low >= 2 * LANES || high <= PAGE - 2 * LANES) __builtin_memset(scores, 0, call.count * sizeof *scores);
    for (int slot = low / (2 * LANES) * (2 * LANES); slot < high; slot += 2 * LANES) {
        const Tile tile{bytes(call.queries), call.dim * sizeof(float), bytes(scores[0] + slot), sizeof *scores,
                        0, call.dim, false};
        run_tiles<FloatTiles, FloatTiles::WIDE>(keys(slot), tile, call.count);
    }
    for (int q = 0; q < call.count; ++q) {
        vf weights[PAGE_VECTORS];
        __builtin_memcpy(weights, scores[q], sizeof weights);
        weigh(weights, call.low[q], call.high[q], call.cap, call.partials + q * stride + round_up(call.dim, PAD));
        __builtin_memcpy(scores[q], weights, sizeof weights);
    }
    for (int d = 0; d < call.dim; d += 2 * LANES) {
        const Tile tile{bytes(scores[0]), sizeof *scores, bytes(call.partials + d), stride * sizeof(float),
                        low, high, false};
        run_tiles<FloatTiles, FloatTiles::WIDE>(values(d), tile, call.count);
    }
}

void attend_page(const PageCall& call) {
    if (call.type == KvType::I16) return attend_int16(call);
    const size_t padded = round_up(call.dim, PAD), half = PAGE * padded;
    const uint8_t* head = call.head;
    if (call.type == KvType::F16) {
        using Halves = PackedFloats<Type::F16>;
        return attend_with(
            call, [=](int slot) { return Halves(head, 2 * STRIP * padded, slot); },
            [=](int d) { return Halves(head + 2 * half, 2 * STRIP * PAGE, d); });
    }
    if (call.type == KvType::F32) {
        using Floats = PackedFloats<Type::F32>;
        return attend_with(
            call, [=](int slot) { return Floats(head, 4 * STRIP * padded, slot); },
            [=](int d) { return Floats(head + 4 * half, 4 * STRIP * PAGE, d); });
    }
    const float* scales = reinterpret_cast<const float*>(head + 2 * half);
    attend_with(
        call, [=](int slot) { return ScaledBytes<true>(head, STRIP * padded, slot, scales); },
        [=](int d) { return ScaledBytes<false>(head + half, STRIP * PAGE, d, scales + half / 32); });
}
