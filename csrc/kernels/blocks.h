// The quantised formats, decoded for LANES rows at once.
//
// Every format is seen as blocks of 32 columns, numbered `sub` within a raw block. `quad(j)` gives columns
// 4j..4j+3 as the bytes of each lane, and a weight is `scale(half) * (byte - BIAS) + offset(half)`.
#pragma once

struct Planes {
    const uint8_t *words, *halves;
    size_t sub;

    INLINE vu word(size_t i) const { return load<vu>(words + i * 4 * STRIP); }
    INLINE vf half(int i) const { return load_f16(halves + i * 2 * STRIP); }
    // Byte `i` of the words, under `mask`, as a number.
    INLINE vu byte(size_t i, uint32_t mask = 0xff) const { return word(i >> 2) >> 8 * (i & 3) & mask; }
    // `bits` bits of each byte of a word, from bit `from` up.
    INLINE vu fields(size_t i, int from, int bits) const { return word(i) >> from & 0x01010101u * ((1u << bits) - 1); }
    // 32 columns in 16 bytes: the low nibbles come first.
    INLINE vu nibbles(size_t first, int j) const { return fields(first + (j & 3), j & 4, 4); }
};

template <int BIAS_, int GROUPS_, bool HAS_OFFSET_> struct Traits {
    static constexpr int BIAS = BIAS_, GROUPS = GROUPS_;  // GROUPS: scales in 32 columns
    static constexpr bool HAS_OFFSET = HAS_OFFSET_;
};

template <Type TYPE> struct Block;

template <> struct Block<Type::Q4_0> : Planes, Traits<8, 1, false> {
    INLINE vu quad(int j) const { return nibbles(0, j); }
    INLINE vf scale(int) const { return half(0); }
};

template <> struct Block<Type::Q4_1> : Planes, Traits<0, 1, true> {
    INLINE vu quad(int j) const { return nibbles(0, j); }
    INLINE vf scale(int) const { return half(0); }
    INLINE vf offset(int) const { return half(1); }
};

// Packing has moved the fifth bit of column 4j + b to bit 8b + j of word 0.
struct FiveBits : Planes {
    INLINE vu quad(int j) const {
        return nibbles(1, j) | ((j < 4 ? word(0) << (4 - j) : word(0) >> (j - 4)) & 0x10101010);
    }
    INLINE vf scale(int) const { return half(0); }
};

template <> struct Block<Type::Q5_0> : FiveBits, Traits<16, 1, false> {};

template <> struct Block<Type::Q5_1> : FiveBits, Traits<16, 1, true> {
    INLINE vf minimum() const { return half(1); }
    INLINE vf offset(int) const { return minimum() + 16.0f * half(0); }
};

template <> struct Block<Type::Q8_0> : Planes, Traits<SIGNED, 1, false> {
    INLINE vu quad(int j) const { return word(j); }
    INLINE vf scale(int) const { return half(0); }
};

constexpr int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <> struct Block<Type::IQ4_NL> : Planes, Traits<SIGNED, 1, false> {
    INLINE vu quad(int j) const { return look_up(IQ4_LEVELS, nibbles(0, j)); }
    INLINE vf scale(int) const { return half(0); }
};

template <> struct Block<Type::IQ4_XS> : Planes, Traits<SIGNED, 1, false> {
    INLINE vu quad(int j) const { return look_up(IQ4_LEVELS, nibbles(1 + 4 * sub, j)); }
    INLINE vf scale(int) const {
        const vu low = word(0) >> 4 * sub & 15, high = load_u16(halves + 2 * STRIP) >> 2 * sub & 3;
        return half(0) * to_float((vi)(low | high << 4) - 32);
    }
};

template <> struct Block<Type::Q2_K> : Planes, Traits<0, 2, true> {
    INLINE vu quad(int j) const { return fields(4 + 8 * (sub >> 2) + j, 2 * (sub & 3), 2); }
    INLINE vf scale(int h) const { return half(0) * to_float((vi)byte(2 * sub + h, 15)); }
    INLINE vf offset(int h) const { return -half(1) * to_float((vi)(byte(2 * sub + h) >> 4)); }
};

// Stored with a bias of 4; raised to 32 to share Q6_K's sums.
template <> struct Block<Type::Q3_K> : Planes, Traits<32, 2, false> {
    INLINE vu quad(int j) const {
        return (fields(8 + 8 * (sub >> 2) + j, 2 * (sub & 3), 2) | fields(j, sub, 1) << 2) + 0x1c1c1c1c;
    }
    INLINE vf scale(int h) const {
        const size_t i = 2 * sub + h;
        const vu low = byte(96 + (i & 7)) >> 4 * (i >> 3) & 15, high = byte(104 + (i & 3)) >> 2 * (i >> 2) & 3;
        return half(0) * to_float((vi)(low | high << 4) - 32);
    }
};

// Eight 6-bit scales and eight 6-bit minima in the first 12 bytes.
struct SixBitScales : Planes {
    INLINE vf unpacked(int which) const {
        if (sub < 4) return to_float((vi)byte(4 * which + sub, 63));
        return to_float((vi)((byte(4 + sub) >> 4 * which & 15) | byte(4 * which + sub - 4, 0xc0) >> 2));
    }
    INLINE vf scale(int) const { return half(0) * unpacked(0); }
};

template <> struct Block<Type::Q4_K> : SixBitScales, Traits<0, 1, true> {
    INLINE vu quad(int j) const { return fields(3 + 8 * (sub >> 1) + j, 4 * (sub & 1), 4); }
    INLINE vf offset(int) const { return -half(1) * unpacked(1); }
};

template <> struct Block<Type::Q5_K> : SixBitScales, Traits<16, 1, true> {
    INLINE vu quad(int j) const {
        return fields(11 + 8 * (sub >> 1) + j, 4 * (sub & 1), 4) | fields(3 + j, sub, 1) << 4;
    }
    INLINE vf minimum() const { return -half(1) * unpacked(1); }
    INLINE vf offset(int) const { return minimum() + 16.0f * scale(0); }
};

// Packing has put the 16 scales first, and then six words for each 32 columns. Their bytes have the first six quads
// in their low bits, and the top two bits of each three words make another quad.
template <> struct Block<Type::Q6_K> : Planes, Traits<32, 2, false> {
    INLINE vu quad(int j) const {
        const size_t first = 4 + 6 * sub, three = first + 3 * (j - 6);
        if (j < 6) return fields(first + j, 0, 6);
        return fields(three, 6, 2) | (word(three + 1) >> 4 & 0x0c0c0c0c) | (word(three + 2) >> 2 & 0x30303030);
    }
    INLINE vf scale(int h) const {
        return half(0) * to_float((vi)(word(sub / 2) << (24 - 8 * h - 16 * (sub % 2))) >> 24);
    }
};

// Two vectors' worth of a matrix's rows, the height of every tile.
struct PanelPair {
    const uint8_t* strip[2];
    int lane[2];

    INLINE PanelPair(const uint8_t* data, size_t strip_bytes, int row) {
        for (int p = 0; p < 2; ++p) {
            // Spelled out so that the compiler sees when both panels lie in one strip, a constant apart.
            strip[p] = data + (row / STRIP + (LANES == STRIP ? p : 0)) * strip_bytes;
            lane[p] = LANES == STRIP ? 0 : (2 * LANES == STRIP ? 0 : row % STRIP) + p * LANES;
        }
    }

    INLINE void move(size_t bytes) { strip[0] += bytes, strip[1] += bytes; }

    // The hardware prefetcher stops at page edges; on a Zen 3, decode is a fifth slower without this.
    template <int BYTES, int AHEAD = 1024, int LOCALITY = 3> INLINE void prefetch(size_t offset) const {
        UNROLL for (int p = 0; p < (LANES == STRIP ? 2 : 1); ++p) {
            UNROLL for (int line = 0; line < BYTES; line += 64) {
                __builtin_prefetch(strip[p] + offset + AHEAD + line, 0, LOCALITY);
            }
        }
    }
};

// A quantised matrix as it is kept.
template <Type TYPE> struct PackedBlocks : PanelPair {
    using PanelPair::PanelPair;
    using Decoder = Block<TYPE>;
    static constexpr Format FORMAT = format_of(TYPE);
    static constexpr unsigned SUBS = FORMAT.values / 32, STEP = FORMAT.bytes * STRIP / SUBS;

    INLINE Decoder at(unsigned block, int p) const {
        const uint8_t* raw = strip[p] + size_t(block / SUBS) * FORMAT.bytes * STRIP;
        Decoder decoder;
        static_cast<Planes&>(decoder) = {raw + words_in_strip(FORMAT) + 4 * lane[p],
                                         raw + halves_in_strip(FORMAT) + 2 * lane[p], block % SUBS};
        return decoder;
    }
    // Some parts of a raw block are read again and again, so all of it must have come before the first is needed.
    INLINE void fetch(unsigned block) const { prefetch<STEP>(size_t(block + SUBS) * STEP); }
    INLINE void fetch_to_l2(size_t block) const { prefetch<STEP, 0, 1>(block * STEP); }
};

// Blocks decoded once, for many tokens.
template <int BIAS, int GROUPS, bool HAS_OFFSET> struct UnpackedBlocks {
    struct Decoder : Traits<BIAS, GROUPS, HAS_OFFSET> {
        vu quads[8];
        vf factors[GROUPS * (1 + HAS_OFFSET)];
        INLINE vu quad(int j) const { return quads[j]; }
        INLINE vf scale(int h) const { return factors[h]; }
        INLINE vf offset(int h) const { return factors[GROUPS + h]; }
    };

    // With AVX2 about 21 KB, which leaves room in a 32 KB L1 for the activations passing through.
    static constexpr int CAPACITY = LANES == 16 ? 24 : 36;
    Decoder blocks[CAPACITY][2];

    template <class Packed> INLINE void fill(const Packed& packed, int first, int count) {
        for (int b = 0; b < count; ++b) {
            packed.fetch(first + b);
            UNROLL for (int p = 0; p < 2; ++p) {
                const auto from = packed.at(first + b, p);
                Decoder& to = blocks[b][p];
                UNROLL for (int j = 0; j < 8; ++j) to.quads[j] = from.quad(j);
                UNROLL for (int h = 0; h < GROUPS; ++h) {
                    to.factors[h] = from.scale(h);
                    if constexpr (HAS_OFFSET) to.factors[GROUPS + h] = from.offset(h);
                }
            }
        }
    }
    INLINE const Decoder& at(int block, int p) const { return blocks[block][p]; }
    INLINE void fetch(int) const {}
};

// A float matrix as it is kept, and so also 16-bit keys and values.
template <Type TYPE> struct PackedFloats : PanelPair {
    using PanelPair::PanelPair;
    static constexpr int SIZE = format_of(TYPE).bytes, STEP = STRIP * SIZE;

    INLINE vf at(size_t column, int p) const {
        const uint8_t* from = strip[p] + (column * STRIP + lane[p]) * SIZE;
        return TYPE == Type::F32 ? load<vf>(from) : TYPE == Type::F16 ? load_f16(from) : (vf)(load_u16(from) << 16);
    }
    INLINE void fetch(size_t column) const { prefetch<STEP>(column * STEP); }
    INLINE void fetch_to_l2(size_t column) const { prefetch<STEP, 0, 1>(column * STEP); }
};

struct UnpackedFloats {
    static constexpr int CAPACITY = LANES == 16 ? 192 : 288;
    vf columns[CAPACITY][2];

    template <class Packed> INLINE void fill(const Packed& packed, int first, int count) {
        for (int c = 0; c < count; ++c) {
            packed.fetch(first + c);
            UNROLL for (int p = 0; p < 2; ++p) columns[c][p] = packed.at(first + c, p);
        }
    }
    INLINE vf at(size_t column, int p) const { return columns[column][p]; }
    INLINE void fetch(size_t) const {}
};

template <Type TYPE> struct TypeTag {
    static constexpr Type VALUE = TYPE;
};

// Calls `visit` with the tag of a type known only at run time.
template <int I = 0, class Visit> INLINE void with_type(Type type, Visit visit) {
    if (type == Type(I)) return visit(TypeTag<Type(I)>{});
    if constexpr (I + 1 < sizeof FORMATS / sizeof *FORMATS) with_type<I + 1>(type, visit);
}
