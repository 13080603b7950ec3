// Approximate logits from a sketch of the head (see layout.h).
#pragma once

// Vectors in one 64-byte plane of a tile.
constexpr int PLANE_VECTORS = 16 / LANES;

INLINE uint32_t join_bits(vu bits) {
    uint32_t all = 0;
    UNROLL for (int i = 0; i < LANES; ++i) all |= bits[i];
    return all;
}

// One shuffle looks up four columns' worth of products for 4 * LANES rows: a quarter of the work of multiplying.
uint64_t scan(const uint8_t* tile, int columns, const SketchQuery& query, float floor, float* scores) {
    constexpr int AHEAD = 4096;  // bytes to prefetch into L2; the factors are read out of order, so more than their size

    // Bytes are summed as 16-bit lanes. What the odd bytes add to `both` is taken out at the end.
    vus both[PLANE_VECTORS] = {}, odd[PLANE_VECTORS] = {};
    const uint8_t* signs = tile;
    const int8_t* tables = query.tables;
    for (int column = 0; column < columns; column += 32, signs += 4 * SKETCH_ROWS, tables += 8 * 16) {
        vu bytes[PLANE_VECTORS] = {};  // eight entries of at most 31 cannot carry
        UNROLL for (int plane = 0; plane < 4; ++plane) {
            __builtin_prefetch(signs + plane * SKETCH_ROWS + AHEAD, 0, 1);
            UNROLL for (int v = 0; v < PLANE_VECTORS; ++v) {
                const vu bits = load<vu>(signs + plane * SKETCH_ROWS + v * sizeof(vu));
                bytes[v] += look_up(tables + 32 * plane, bits & 0x0f0f0f0f) +
                            look_up(tables + 32 * plane + 16, bits >> 4 & 0x0f0f0f0f);
            }
        }
        UNROLL for (int v = 0; v < PLANE_VECTORS; ++v) both[v] += (vus)bytes[v], odd[v] += (vus)bytes[v] >> 8;
    }

    using D = Dot<SIGNED>;
    const SketchFactors& factors = *reinterpret_cast<const SketchFactors*>(signs);
    vu lane_bits, passed[2] = {};
    UNROLL for (int i = 0; i < LANES; ++i) lane_bits[i] = 1u << i;
    UNROLL for (int row = 0; row < SKETCH_ROWS; row += LANES) {
        constexpr int ROW_BYTES = sizeof factors / SKETCH_ROWS;
        UNROLL for (int line = 0; line < LANES * ROW_BYTES; line += 64) {
            __builtin_prefetch(signs + row * ROW_BYTES + line + AHEAD, 0, 1);
        }
        D::Sum lead = D::start(query.lead, 0);
        UNROLL for (int j = 0; j < 8; ++j) {
            lead = D::add(lead, load<vu>(factors.lead[j][row]), splat_word(query.lead.q + 4 * j));
        }
        const int byte = row / 16, v = row % 16 / LANES;
        const vu pairs = (vu)(byte % 2 ? odd[v] : both[v] - (odd[v] << 8));
        const vf rest = fma(to_float((vi)(byte / 2 ? pairs >> 16 : pairs & 0xffff)), splat(query.unit),
                            splat(query.offset));
        vf score = fma(rest, load_f16(factors.step + row), load<vf>(factors.bias + row));
        score = fma(to_float(D::finish(lead)), load_f16(factors.lead_scale + row) * query.lead.scale, score);
        store(scores + row, score);
        passed[row / 32] |= (vu)(score >= floor) & lane_bits << row % 32;
    }
    return join_bits(passed[0]) | uint64_t(join_bits(passed[1])) << 32;
}

int refine(const uint8_t* levels, int columns, const int8_t* query) {
    using D = Dot<0>;
    const int bytes = columns / 4, stride = int(round_up(bytes, 64));
    vi total{};
    // The last vector may reach into the next row, where it meets the zeros of the query's padding.
    for (int at = 0; at < bytes; at += sizeof(vu)) {
        const vu fields = load<vu>(levels + at);
        D::Sum sum{};
        UNROLL for (int field = 0; field < 4; ++field) {
            sum = D::add(sum, fields >> 2 * field & 0x03030303, load<vu>(query + field * stride + at));
        }
        total += D::finish(sum);
    }
    return int(sum_lanes(to_float(total)));
}
