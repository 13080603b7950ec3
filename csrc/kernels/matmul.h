// Matrix products. In every tile a lane owns one output and adds its terms in column order, so the bits of a result
// do not depend on the tile, on the other tokens or on how the work was divided.
#pragma once

// Tokens by two vectors of outputs. With `resume`, the sums go on from what `out` holds.
struct Tile {
    const uint8_t* in;
    size_t in_stride;
    uint8_t* out;
    size_t out_stride;
    int first, last;  // blocks, or float columns
    bool resume;
    size_t apart = sizeof(vf);  // bytes from the first vector of outputs to the second

    template <int T> INLINE void begin(vf (&sums)[T][2]) const {
        UNROLL for (int t = 0; t < T; ++t) {
            UNROLL for (int p = 0; p < 2; ++p) {
                sums[t][p] = resume ? load<vf>(out + t * out_stride + p * apart) : vf{};
            }
        }
    }
    template <int T> INLINE void end(const vf (&sums)[T][2]) const {
        UNROLL for (int t = 0; t < T; ++t) {
            UNROLL for (int p = 0; p < 2; ++p) store(out + t * out_stride + p * apart, sums[t][p]);
        }
    }
};

struct FloatTiles {
    static constexpr int DIRECT = 6, WIDE = 6;  // 12 sums, 2 weights and a broadcast fill AVX2's 16 registers

    template <int T, class Source> static __attribute__((noinline)) void run(const Source& weights, const Tile& tile) {
        vf sums[T][2];
        tile.begin(sums);
        const float* in[T];
        UNROLL for (int t = 0; t < T; ++t) in[t] = reinterpret_cast<const float*>(tile.in + t * tile.in_stride);
        _Pragma("GCC unroll 2") for (size_t column = tile.first, last = tile.last; column < last; ++column) {
            weights.fetch(column);
            const vf w[2] = {weights.at(column, 0), weights.at(column, 1)};
            UNROLL for (int t = 0; t < T; ++t) {
                const vf a = splat(in[t][column]);
                UNROLL for (int p = 0; p < 2; ++p) sums[t][p] = fma(w[p], a, sums[t][p]);
            }
        }
        tile.end(sums);
    }

    template <class Source>
    static INLINE void step(vf (&sums)[1][2], const Source& weights, const uint8_t* in, int at) {
        const vf a = splat(reinterpret_cast<const float*>(in)[at]);
        UNROLL for (int p = 0; p < 2; ++p) sums[0][p] = fma(weights.at(at, p), a, sums[0][p]);
    }
};

struct IntegerTiles {
    static constexpr int DIRECT = 4, WIDE = LANES == 16 ? 6 : 4;

    template <int T, class Source> static __attribute__((noinline)) void run(const Source& weights, const Tile& tile) {
        vf sums[T][2];
        tile.begin(sums);
        const size_t stride = tile.in_stride;
        const uint8_t* in = tile.in + tile.first * sizeof(Quantised);
        for (int block = tile.first, last = tile.last; block < last; ++block, in += sizeof(Quantised)) {
            weights.fetch(block);
            add_block<T, typename Source::Decoder>(sums, weights.at(block, 0), weights.at(block, 1), in, stride);
        }
        tile.end(sums);
    }

    template <class Source>
    static INLINE void step(vf (&sums)[1][2], const Source& weights, const uint8_t* in, int at) {
        in += at * sizeof(Quantised);
        add_block<1, typename Source::Decoder>(sums, weights.at(at, 0), weights.at(at, 1), in, 0);
    }

    template <int T, class W>
    static INLINE void add_block(vf (&sums)[T][2], const W& w0, const W& w1, const uint8_t* in, size_t stride) {
        using D = Dot<W::BIAS>;
        constexpr int QUADS = 8 / W::GROUPS;
        const auto a = [=](int t) -> const Quantised& { return *reinterpret_cast<const Quantised*>(in + t * stride); };
        UNROLL for (int h = 0; h < W::GROUPS; ++h) {
            typename D::Sum dots[T][2];
            UNROLL for (int t = 0; t < T; ++t) dots[t][0] = dots[t][1] = D::start(a(t), h);
            UNROLL for (int j = h * QUADS; j < (h + 1) * QUADS; ++j) {
                const vu w[2] = {w0.quad(j), w1.quad(j)};
                UNROLL for (int t = 0; t < T; ++t) {
                    const vu bytes = splat_word(a(t).q + 4 * j);
                    UNROLL for (int p = 0; p < 2; ++p) {
                        dots[t][p] = D::add(dots[t][p], w[p], bytes);
                        keep_in_register(dots[t][p]);
                    }
                }
            }
            UNROLL for (int p = 0; p < 2; ++p) {
                const W& w = p ? w1 : w0;
                const vf scale = w.scale(h);
                UNROLL for (int t = 0; t < T; ++t) {
                    sums[t][p] = fma(to_float(D::finish(dots[t][p])), scale * a(t).scale, sums[t][p]);
                    if constexpr (W::HAS_OFFSET) sums[t][p] = fma(w.offset(h), total<W::GROUPS>(a(t), h), sums[t][p]);
                }
            }
        }
    }

    // The sum of the activations under one scale.
    template <int GROUPS> static INLINE vf total(const Quantised& a, int half) {
        if (GROUPS == 1) return splat(a.total);
        return to_float(Dot<32>::finish(Dot<32>::start(a, half))) * (a.scale / -32);
    }
};

template <class Tiles, int T, class Source> INLINE void run_tile(const Source& weights, const Tile& tile, int tokens) {
    if (tokens == T) return Tiles::template run<T>(weights, tile);
    if constexpr (T > 1) run_tile<Tiles, T - 1>(weights, tile, tokens);
}

// Covers `tokens` with tiles of at most MOST, the last two of even size rather than one full and one thin.
template <class Tiles, int MOST, class Source, class Before = void (*)()>
INLINE void run_tiles(const Source& weights, Tile tile, int tokens, Before before_each = [] {}) {
    while (tokens > 0) {
        before_each();
        const int count = tokens > MOST && tokens < 2 * MOST ? (tokens + 1) / 2 : lesser(tokens, MOST);
        run_tile<Tiles, MOST>(weights, tile, count);
        tile.in += count * tile.in_stride;
        tile.out += count * tile.out_stride;
        tokens -= count;
    }
}

// One token, and STREAMS tiles that lie `apart` rows from each other. With narrow vectors, a core reads several
// streams faster than one.
constexpr int STREAMS = 4;

template <class Tiles, class Packed>
__attribute__((noinline)) void run_streams(const Strips& matrix, int row, int apart, const uint8_t* in, float* out,
                                           int steps) {
    vf sums[STREAMS][1][2] = {};
    const Packed first(matrix.data, matrix.strip_bytes, row);
    const size_t distance = apart / STRIP * matrix.strip_bytes;
    for (int at = 0; at < steps; ++at) {
        Packed weights = first;
        _Pragma("GCC unroll 1") for (int s = 0; s < STREAMS; ++s, weights.move(distance)) {
            weights.fetch(at);
            Tiles::step(sums[s], weights, in, at);
        }
    }
    for (int s = 0; s < STREAMS; ++s) __builtin_memcpy(out + s * apart, sums[s], sizeof sums[s]);
}

// Strips that are read one after another, from start to end. They are prefetched only as far as L2: on a Zen 4,
// prefetching into L1 makes decoding a quarter slower than not prefetching at all.
template <class Packed> struct Streamed : Packed {
    using Packed::Packed;
    INLINE void fetch(size_t step) const { this->fetch_to_l2(step + 4096 / Packed::STEP); }
};

// Where a vector is a whole strip, a tile takes one strip from each half of the rows, which makes two long streams.
// With neighbouring strips, one of them would break off at every tile.
template <class Tiles, class Packed>
INLINE void multiply_halves(const Strips& matrix, int first, int last, Rows in, Rows out, int steps) {
    const size_t half = (last - first) / 2, apart = half / STRIP * matrix.strip_bytes;
    for (size_t row = 0; row < half; row += STRIP) {
        const Streamed<Packed> weights(matrix.data + (first + row) / STRIP * matrix.strip_bytes, apart, 0);
        Tile tile{in.data, in.stride, out.data + row * sizeof(float), out.stride, 0, steps, false};
        tile.apart = half * sizeof(float);
        run_tiles<Tiles, Tiles::WIDE>(weights, tile, in.count);
    }
}

// `steps` blocks or columns of `step_bytes` each make a row of `in`.
template <class Tiles, class Packed, class Unpacked>
void multiply_as(const Strips& matrix, int first, int last, Rows in, Rows out, int steps, size_t step_bytes) {
    // A few tokens are bound by reading the weights, so they decode them on the way.
    if constexpr (LANES == STRIP) {
        if (in.count <= 4 * Tiles::WIDE) return multiply_halves<Tiles, Packed>(matrix, first, last, in, out, steps);
    } else if (in.count <= 2 * Tiles::DIRECT) {
        constexpr int UNIT = 2 * LANES > STRIP ? 2 * LANES : STRIP;  // whole tiles and whole strips
        const int apart = in.count == 1 ? (last - first) / (STREAMS * UNIT) * UNIT : 0;
        float* const outputs = reinterpret_cast<float*>(out.data);
        for (int row = 0; row < apart; row += 2 * LANES) {
            run_streams<Tiles, Packed>(matrix, first + row, apart, in.data, outputs + row, steps);
        }
        for (int row = first + STREAMS * apart; row < last; row += 2 * LANES) {
            const Tile tile{in.data, in.stride, out.data + (row - first) * sizeof(float), out.stride, 0, steps, false};
            run_tiles<Tiles, Tiles::DIRECT>(Packed(matrix.data, matrix.strip_bytes, row), tile, in.count);
        }
        return;
    }
    // Many tokens share a slab of unpacked weights in L1, while that slab's activations stay in L2.
    Unpacked unpacked;
    const int slabs = (steps + Unpacked::CAPACITY - 1) / Unpacked::CAPACITY, slab = (steps + slabs - 1) / slabs;
    const int passes = (in.count + 191) / 192, pass = int(round_up((in.count + passes - 1) / passes, Tiles::WIDE));
    for (int token = 0; token < in.count; token += pass) {
        for (int step = 0; step < steps; step += slab) {
            const int count = lesser(slab, steps - step);
            for (int row = first; row < last; row += 2 * LANES) {
                unpacked.fill(Packed(matrix.data, matrix.strip_bytes, row), step, count);
                const Tile tile{in.data + token * in.stride + step * step_bytes, in.stride,
                                out.data + token * out.stride + (row - first) * sizeof(float), out.stride,
                                0, count, step > 0};
                // Meanwhile the next slab comes from memory, a few lines before each tile.
                const int tokens = lesser(pass, in.count - token), share = count * Tiles::WIDE / tokens + 1;
                const Packed next(matrix.data, matrix.strip_bytes, row + 2 * LANES < last ? row + 2 * LANES : first);
                int fetched = row + 2 * LANES < last ? step : step + count;
                const int end = lesser(fetched + count, steps);
                run_tiles<Tiles, Tiles::WIDE>(unpacked, tile, tokens, [&] {
                    for (const int until = lesser(fetched + share, end); fetched < until;) next.fetch_to_l2(fetched++);
                });
            }
        }
    }
}

void multiply(const Strips& matrix, int first, int last, Rows in, Rows out) {
    if (matrix.type == Type::I16) return multiply_int16(matrix, first, last, in, out);
    with_type(matrix.type, [&](auto tag) {
        constexpr Type TYPE = decltype(tag)::VALUE;
        if constexpr (is_quantised(TYPE)) {
            using B = Block<TYPE>;
            multiply_as<IntegerTiles, PackedBlocks<TYPE>, UnpackedBlocks<B::BIAS, B::GROUPS, B::HAS_OFFSET>>(
                matrix, first, last, in, out, matrix.columns / 32, sizeof(Quantised));
        } else {
            multiply_as<FloatTiles, PackedFloats<TYPE>, UnpackedFloats>(matrix, first, last, in, out, matrix.columns,
                                                                        sizeof(float));
        }
    });
}

// Calls `emit(column, weights)` for every column of the LANES rows from `row` on.
template <Type TYPE, class Emit> INLINE void decode_panel(const Strips& matrix, int row, Emit emit) {
    const int pair = row / (2 * LANES) * (2 * LANES), p = row / LANES % 2;
    if constexpr (is_quantised(TYPE)) {
        using B = Block<TYPE>;
        const PackedBlocks<TYPE> packed(matrix.data, matrix.strip_bytes, pair);
        for (int column = 0; column < matrix.columns; column += 4) {
            const B block = packed.at(column / 32, p);
            const int j = column / 4 % 8, half = j * B::GROUPS / 8;
            const vu bytes = block.quad(j);
            for (int i = 0; i < 4; ++i) {
                // An offset that includes the bias has been rounded, so exact values start from the stored minimum.
                constexpr int BIAS = B::BIAS == SIGNED || B::HAS_OFFSET ? 0 : B::BIAS;
                const vi level = ((vi)(bytes << (24 - 8 * i)) >> 24) - BIAS;
                vf weights = to_float(level) * block.scale(half);
                if constexpr (B::HAS_OFFSET && B::BIAS != 0) weights += block.minimum();
                if constexpr (B::HAS_OFFSET && B::BIAS == 0) weights += block.offset(half);
                emit(column + i, weights);
            }
        }
    } else {
        const PackedFloats<TYPE> packed(matrix.data, matrix.strip_bytes, pair);
        for (int column = 0; column < matrix.columns; ++column) emit(column, packed.at(column, p));
    }
}

void decode(const Strips& matrix, int first, Rows out) {
    with_type(matrix.type, [&](auto tag) {
        for (int panel = first / LANES * LANES; panel < first + out.count; panel += LANES) {
            const int from = greater(first, panel), to = lesser(first + out.count, panel + LANES);
            decode_panel<decltype(tag)::VALUE>(matrix, panel, [&](int column, vf weights) {
                for (int row = from; row < to; ++row) {
                    reinterpret_cast<float*>(out.data + (row - first) * out.stride)[column] = weights[row - panel];
                }
            });
        }
    });
}
