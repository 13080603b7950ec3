// Quantised products of two or more tokens with Arm's SMMLA, which multiplies two tokens by two rows over eight
// columns. The rest of the neon_i8mm set is neon_dot's. The rules of target.cpp about linkage hold here too.
//
// A vector of sums holds {token 0 row 0, token 0 row 1, token 1 row 0, token 1 row 1}. Each lane finds the integers
// of matmul.h's IntegerTiles and adds the same float terms in the same order, so the results have the same bits.
#include <arm_neon.h>

#include "../kernels.h"

namespace gemlet::neon_dot { extern const Kernels KERNELS; }

namespace gemlet::neon_i8mm {
namespace {

#include "simd.h"
#include "dot.h"
#include "blocks.h"

constexpr int ROW_PAIRS = 4;    // in a tile, which is as high as a PanelPair
constexpr int TOKEN_PAIRS = 2;  // in a full tile
constexpr int SLAB = 24;        // blocks that are unpacked at once
constexpr int PASS = 64;        // tokens that share them; paired, they take up to 84 KB of the stack

// The low halves of `a` and `b` side by side, or the high halves.
template <class V> INLINE V join(V a, V b, int high) {
    const uint64x2_t x = (uint64x2_t)a, y = (uint64x2_t)b;
    return (V)(high ? vzip2q_u64(x, y) : vzip1q_u64(x, y));
}

// One block of two tokens, with each number in the lanes of the sums that need it.
template <int BIAS, int GROUPS, bool HAS_OFFSET> struct TokenPair {
    static constexpr bool HAS_START = BIAS != 0 && BIAS != SIGNED;

    vu octets[4];  // eight columns of one token, then of the other
    vf factors[1 + GROUPS * (HAS_START + HAS_OFFSET)];

    INLINE vf scale() const { return factors[0]; }
    INLINE vi start(int h) const {
        if constexpr (HAS_START) return (vi)factors[1 + h];
        return vi{};
    }
    INLINE vf total(int h) const { return factors[1 + GROUPS * HAS_START + h]; }

    INLINE void fill(const Quantised& a, const Quantised& b) {
        UNROLL for (int j = 0; j < 4; ++j) {
            octets[j] = join(load<vu>(a.q + j / 2 * 16), load<vu>(b.q + j / 2 * 16), j % 2);
        }
        factors[0] = vf{a.scale, a.scale, b.scale, b.scale};
        UNROLL for (int h = 0; h < GROUPS; ++h) {
            if constexpr (HAS_START) factors[1 + h] = (vf)join(Dot<BIAS>::start(a, h), Dot<BIAS>::start(b, h), 0);
            if constexpr (HAS_OFFSET) {
                const vf of_half = to_float(join(Dot<32>::start(a, h), Dot<32>::start(b, h), 0)) * (scale() / -32);
                factors[1 + GROUPS * HAS_START + h] = GROUPS == 1 ? vf{a.total, a.total, b.total, b.total} : of_half;
            }
        }
    }
};

// One block of a tile's rows as it is kept. `octet(j, r)` gives columns 8j..8j+7 of rows 2r and 2r + 1.
template <class B> struct PackedRows {
    B panels[2];

    INLINE vu octet(int j, int r) const {
        const uint32x4_t low = (uint32x4_t)panels[r / 2].quad(2 * j), high = (uint32x4_t)panels[r / 2].quad(2 * j + 1);
        return (vu)(r % 2 ? vzip2q_u32(low, high) : vzip1q_u32(low, high));
    }
    INLINE vf scale(int h, int r) const { return twice(panels[r / 2].scale(h), r); }
    INLINE vf offset(int h, int r) const { return twice(panels[r / 2].offset(h), r); }
    static INLINE vf twice(vf panel, int r) { return join(panel, panel, r % 2); }
};

template <Type TYPE> struct PackedSlab {
    PackedBlocks<TYPE> packed;
    int first;

    INLINE PackedRows<Block<TYPE>> at(int block) const {
        packed.fetch(first + block);
        return {{packed.at(first + block, 0), packed.at(first + block, 1)}};
    }
};

// The same, decoded and shuffled once for many tokens.
template <int GROUPS, bool HAS_OFFSET> struct UnpackedSlab {
    struct UnpackedRows {
        vu octets[4][ROW_PAIRS];
        vf factors[GROUPS * (1 + HAS_OFFSET)][ROW_PAIRS];
        INLINE vu octet(int j, int r) const { return octets[j][r]; }
        INLINE vf scale(int h, int r) const { return factors[h][r]; }
        INLINE vf offset(int h, int r) const { return factors[GROUPS + h][r]; }
    };
    UnpackedRows blocks[SLAB];

    template <class Packed> INLINE void fill(const Packed& packed, int count) {
        for (int b = 0; b < count; ++b) {
            const auto from = packed.at(b);
            UNROLL for (int r = 0; r < ROW_PAIRS; ++r) {
                UNROLL for (int j = 0; j < 4; ++j) blocks[b].octets[j][r] = from.octet(j, r);
                UNROLL for (int h = 0; h < GROUPS; ++h) {
                    blocks[b].factors[h][r] = from.scale(h, r);
                    if constexpr (HAS_OFFSET) blocks[b].factors[GROUPS + h][r] = from.offset(h, r);
                }
            }
        }
    }
    INLINE const UnpackedRows& at(int block) const { return blocks[block]; }
};

// An odd token at the end makes a pair with itself, and its results are written twice.
INLINE uint8_t* token_row(const Rows& rows, int token) {
    return rows.data + lesser(token, rows.count - 1) * rows.stride;
}

// `in` is [PAIRS][blocks]. With `resume`, the sums go on from what `out` holds.
template <int PAIRS, class Slab, int BIAS, int GROUPS, bool HAS_OFFSET>
__attribute__((noinline)) void run_tile(const Slab& weights, const TokenPair<BIAS, GROUPS, HAS_OFFSET>* in, int blocks,
                                        Rows out, bool resume) {
    const auto panel = [&](int token, int p) { return token_row(out, token) + p * sizeof(vf); };
    vf sums[PAIRS][ROW_PAIRS];
    UNROLL for (int t = 0; t < PAIRS; ++t) {
        UNROLL for (int r = 0; r < ROW_PAIRS; ++r) {
            sums[t][r] = resume ? join(load<vf>(panel(2 * t, r / 2)), load<vf>(panel(2 * t + 1, r / 2)), r % 2) : vf{};
        }
    }
    for (int block = 0; block < blocks; ++block, ++in) {
        const auto& w = weights.at(block);
        UNROLL for (int h = 0; h < GROUPS; ++h) {
            int32x4_t dots[PAIRS][ROW_PAIRS];
            UNROLL for (int t = 0; t < PAIRS; ++t) {
                UNROLL for (int r = 0; r < ROW_PAIRS; ++r) dots[t][r] = (int32x4_t)in[t * blocks].start(h);
            }
            UNROLL for (int j = 4 * h / GROUPS; j < 4 * (h + 1) / GROUPS; ++j) {
                UNROLL for (int r = 0; r < ROW_PAIRS; ++r) {
                    const int8x16_t rows = (int8x16_t)w.octet(j, r);
                    UNROLL for (int t = 0; t < PAIRS; ++t) {
                        dots[t][r] = vmmlaq_s32(dots[t][r], (int8x16_t)in[t * blocks].octets[j], rows);
                    }
                }
            }
            UNROLL for (int r = 0; r < ROW_PAIRS; ++r) {
                UNROLL for (int t = 0; t < PAIRS; ++t) {
                    const auto& a = in[t * blocks];
                    sums[t][r] = fma(to_float((vi)dots[t][r]), w.scale(h, r) * a.scale(), sums[t][r]);
                    if constexpr (HAS_OFFSET) sums[t][r] = fma(w.offset(h, r), a.total(h), sums[t][r]);
                }
            }
        }
    }
    UNROLL for (int t = 0; t < 2 * PAIRS; ++t) {
        UNROLL for (int p = 0; p < 2; ++p) store(panel(t, p), join(sums[t / 2][2 * p], sums[t / 2][2 * p + 1], t % 2));
    }
}

template <class Slab, class Pair>
INLINE void run_tiles(const Slab& weights, const Pair* in, int blocks, Rows out, bool resume) {
    while (out.count > 2) {
        run_tile<TOKEN_PAIRS>(weights, in, blocks, out, resume);
        in += TOKEN_PAIRS * blocks;
        out.data += 2 * TOKEN_PAIRS * out.stride;
        out.count -= 2 * TOKEN_PAIRS;
    }
    if (out.count > 0) run_tile<1>(weights, in, blocks, out, resume);
}

// The tokens of a slab are paired once for all rows, and its rows once for all tokens of a pass.
template <Type TYPE>
__attribute__((noinline)) void multiply_as(const Strips& matrix, int first, int last, Rows in, Rows out) {
    using B = Block<TYPE>;
    TokenPair<B::BIAS, B::GROUPS, B::HAS_OFFSET> paired[PASS / 2 * SLAB];
    UnpackedSlab<B::GROUPS, B::HAS_OFFSET> unpacked;
    // One tile's worth of tokens decodes the weights on the way, and reads as far along the rows as `paired` allows.
    const bool direct = in.count <= 2 * TOKEN_PAIRS;
    const int blocks = matrix.columns / 32, most = direct ? PASS / 2 * SLAB / TOKEN_PAIRS : SLAB;
    const int slabs = (blocks + most - 1) / most, slab = (blocks + slabs - 1) / slabs;
    const int passes = (in.count + PASS - 1) / PASS;
    const int pass = int(round_up((in.count + passes - 1) / passes, 2 * TOKEN_PAIRS));
    for (int token = 0; token < in.count; token += pass) {
        const int tokens = lesser(pass, in.count - token);
        for (int block = 0; block < blocks; block += slab) {
            const int count = lesser(slab, blocks - block);
            for (int t = 0; t < tokens; t += 2) {
                const Quantised* a = reinterpret_cast<const Quantised*>(token_row(in, token + t)) + block;
                const Quantised* b = reinterpret_cast<const Quantised*>(token_row(in, token + t + 1)) + block;
                for (int i = 0; i < count; ++i) paired[t / 2 * count + i].fill(a[i], b[i]);
            }
            for (int row = first; row < last; row += 2 * ROW_PAIRS) {
                const PackedSlab<TYPE> packed{{matrix.data, matrix.strip_bytes, row}, block};
                const Rows outputs{out.data + token * out.stride + (row - first) * sizeof(float), out.stride, tokens};
                if (direct) {
                    run_tiles(packed, paired, count, outputs, block > 0);
                } else {
                    unpacked.fill(packed, count);
                    run_tiles(unpacked, paired, count, outputs, block > 0);
                }
            }
        }
    }
}

}  // namespace

void multiply(const Strips& matrix, int first, int last, Rows in, Rows out) {
    with_type(matrix.type, [&](auto tag) {
        constexpr Type TYPE = decltype(tag)::VALUE;
        if constexpr (is_quantised(TYPE)) {
            if (in.count > 1) return multiply_as<TYPE>(matrix, first, last, in, out);
        }
        neon_dot::KERNELS.multiply(matrix, first, last, in, out);
    });
}

}  // namespace gemlet::neon_i8mm
