// The two halves of an adapter's product. As in matmul.h, the bits of a result do not depend on its tile.
#pragma once

// The `a` of a low-rank change has too few rows for a lane to own one, so here lanes share a row and are folded last.
template <Type TYPE, bool QUANTISED, int T>
void narrow_tile(const Narrowing& a, const uint8_t* in, size_t in_stride, uint8_t* out, size_t out_stride) {
    constexpr int SIZE = format_of(TYPE).bytes, BLOCK_BYTES = RANK_TILE * PAD * SIZE;
    vi lane;
    for (int i = 0; i < LANES; ++i) lane[i] = i;
    const uint8_t* weights = a.data;
    for (int first = 0; first < a.rank; first += RANK_TILE) {
        vf sums[T][RANK_TILE] = {};
        for (int column = 0; column < a.columns; column += PAD, weights += BLOCK_BYTES) {
            UNROLL for (int line = 0; line < BLOCK_BYTES; line += 64) __builtin_prefetch(weights + 2048 + line);
            _Pragma("GCC unroll 1") for (int i = 0; i < PAD; i += LANES) {
                vf x[T];
                UNROLL for (int t = 0; t < T; ++t) {
                    if constexpr (QUANTISED) {
                        const Quantised& block = reinterpret_cast<const Quantised*>(in + t * in_stride)[column / PAD];
                        x[t] = to_float(load_i8(block.q + i)) * block.scale;
                    } else {  // a row's padding may hold anything
                        const vf padded = load<vf>(in + t * in_stride + (column + i) * sizeof(float));
                        x[t] = select(lane < a.columns - column - i, padded, vf{});
                    }
                }
                UNROLL for (int r = 0; r < RANK_TILE; ++r) {
                    const uint8_t* from = weights + (r * PAD + i) * SIZE;
                    const vf w = TYPE == Type::F32 ? load<vf>(from) : load_f16(from);
                    UNROLL for (int t = 0; t < T; ++t) sums[t][r] = fma(w, x[t], sums[t][r]);
                }
            }
        }
        UNROLL for (int t = 0; t < T; ++t) {
            float* results = reinterpret_cast<float*>(out + t * out_stride) + first;
            UNROLL for (int r = 0; r < RANK_TILE; ++r) results[r] = sum_lanes(sums[t][r]) * a.scale;
        }
    }
}

template <Type TYPE, bool QUANTISED> void narrow_as(const Narrowing& a, Rows in, Rows out) {
    for (int token = 0; token < in.count; token += 2) {
        const auto tile = token + 1 < in.count ? narrow_tile<TYPE, QUANTISED, 2> : narrow_tile<TYPE, QUANTISED, 1>;
        tile(a, in.data + token * in.stride, in.stride, out.data + token * out.stride, out.stride);
    }
}

void narrow(const Narrowing& a, Rows in, Rows out) {
    if (a.type == Type::F32) return (a.quantised ? narrow_as<Type::F32, true> : narrow_as<Type::F32, false>)(a, in, out);
    (a.quantised ? narrow_as<Type::F16, true> : narrow_as<Type::F16, false>)(a, in, out);
}

template <Type TYPE> void widen_as(const Strips& b, int first, int last, Rows in, Rows out) {
    for (int row = first; row < last; row += 2 * LANES) {
        const Tile tile{in.data, in.stride, out.data + (row - first) * sizeof(float), out.stride, 0, b.columns, true};
        run_tiles<FloatTiles, FloatTiles::DIRECT>(PackedFloats<TYPE>(b.data, b.strip_bytes, row), tile, in.count);
    }
}

void widen(const Strips& b, int first, int last, Rows in, Rows out) {
    (b.type == Type::F32 ? widen_as<Type::F32> : widen_as<Type::F16>)(b, first, last, in, out);
}
