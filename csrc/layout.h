// How weights, quantised activations and KV pages lie in memory. The same on every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemlet {

// Static, because kernel objects built for different CPUs must not share any function.
static constexpr size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

// A matrix is kept as strips of 16 rows, in as many bytes as in the file. Each block of a strip holds the 16 rows'
// raw blocks transposed: first a plane per 32-bit word (64 bytes), then a plane per 16-bit half (32 bytes). A vector
// lane thus owns a row, no product needs a horizontal sum, and decode reads each strip from its start to its end.
// To keep that order, a block of 256 columns has its halves first, and the words of Q6_K are regrouped.
constexpr int STRIP = 16;

// Rows of matrices and columns of values are padded to this, so that no kernel has a partial tile.
constexpr int PAD = 32;

// I16 is in no file, and so has no `Format`: a float matrix may be rounded to it as it is loaded.
enum class Type { F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, I16 };

struct Format {
    const char* name;
    int values, bytes;      // of one raw block
    int words_at, words;    // byte offset and count of its 32-bit words
    int halves_at, halves;  // and of its 16-bit halves
};

constexpr Format FORMATS[] = {
    {"F32", 1, 4, 0, 1, 0, 0},         {"F16", 1, 2, 0, 0, 0, 1},         {"BF16", 1, 2, 0, 0, 0, 1},
    {"Q4_0", 32, 18, 2, 4, 0, 1},      {"Q4_1", 32, 20, 4, 4, 0, 2},      {"Q5_0", 32, 22, 2, 5, 0, 1},
    {"Q5_1", 32, 24, 4, 5, 0, 2},      {"Q8_0", 32, 34, 2, 8, 0, 1},      {"IQ4_NL", 32, 18, 2, 4, 0, 1},
    {"Q2_K", 256, 84, 0, 20, 80, 2},   {"Q3_K", 256, 110, 0, 27, 108, 1}, {"Q4_K", 256, 144, 4, 35, 0, 2},
    {"Q5_K", 256, 176, 4, 43, 0, 2},   {"Q6_K", 256, 210, 0, 52, 208, 1}, {"IQ4_XS", 256, 136, 4, 33, 0, 2},
};

static constexpr const Format& format_of(Type type) { return FORMATS[static_cast<int>(type)]; }
static constexpr int words_in_strip(const Format& f) { return f.values == 256 ? 2 * STRIP * f.halves : 0; }
static constexpr int halves_in_strip(const Format& f) { return f.values == 256 ? 0 : 4 * STRIP * f.words; }
static constexpr bool is_quantised(Type type) { return format_of(type).values > 1; }

struct Strips {
    Type type;
    const uint8_t* data;
    size_t strip_bytes;
    int columns;
};

// A row of I16 is blocks of 32-bit words: a float32 scale, then a word for each pair of columns. The last block may be
// short. A strip has a plane for each word, and a row of input takes the room of a float row.
constexpr int INT16_BLOCK = 128;
constexpr size_t INT16_PLANE = 4 * STRIP;

static constexpr size_t int16_words(size_t width) {
    return (width + INT16_BLOCK - 1) / INT16_BLOCK + (width + 1) / 2;
}

// The first factor of a low-rank change, in F32 or F16, as [rank / RANK_TILE][padded columns / PAD][RANK_TILE][PAD].
// The second is ordinary strips with `rank` columns. backends/native/adapter.py lays out both.
constexpr int RANK_TILE = 4;

struct Narrowing {
    Type type;
    const uint8_t* data;
    int rank, columns;
    float scale;
    bool quantised;  // whether its input is, which is that of the matrix that it changes
};

// 32 activations as the integer kernels read them. The scale is float32 because Gemma overflows float16.
struct Quantised {
    int8_t q[32];  // never -128
    float scale;
    float total;        // scale * sum(q), for formats with a minimum
    int32_t lead;       // -16 * sum(q), in the form of the instruction set's accumulator
    int32_t half_lead;  // -32 * sum(q[:16]), likewise
};

static constexpr size_t float_row_bytes(size_t width) { return round_up(width, PAD) * sizeof(float); }
static constexpr size_t quantised_row_bytes(size_t width) { return round_up(width, 32) / 32 * sizeof(Quantised); }

// One head of one layer in a page, with `dim` padded: keys as [4][dim][16 tokens], then values as
// [dim / 16][64 tokens][16]. Both are strips, so one kernel serves both products and float weights too.
// The 8-bit form adds a float32 scale per token and 32 dimensions: for keys, then for values, each [dim / 32][64].
//
// I16 takes as many bytes as F16, for integers in pairs: keys as [4][dim / 2][16 tokens][2 dimensions], and values as
// [dim / 16][32][16 dimensions][2 tokens]. A token has a bfloat16 step for its key and one for its value. Bit j of
// these is the lowest bit of the key's dimensions 2j and 2j + 1, which are rounded to even or odd to match.
constexpr int PAGE = 64;

enum class KvType { F16, Q8, F32, I16 };

static constexpr size_t kv_head_bytes(KvType type, size_t dim) {
    const size_t values = 2 * PAGE * round_up(dim, PAD);
    if (type == KvType::F32) return values * 4;
    return type == KvType::Q8 ? values + values / 32 * sizeof(float) : values * 2;
}

// Attention over some keys, not yet normalised: [padded dim] weighted values, the greatest score, the sum of weights.
static constexpr size_t partial_floats(size_t dim) { return round_up(dim, PAD) + 16; }

// A sketch is a coarse copy of the head in another basis, written by backends/native/shortlist.py. A row has a bias,
// SKETCH_LEAD columns of 8 bits, and `columns` more of a sign bit and a 2-bit level, in multiples of the row's step.
constexpr int SKETCH_LEAD = 32, SKETCH_ROWS = 64;

// A tile, the part of 64 rows that every search reads, is a 64-byte plane for each 8 columns and then this. In a plane,
// bit i of byte 4n + b is the sign of row 16b + n in the ith column: widening bytes then leaves the rows in order.
struct SketchFactors {
    int8_t lead[SKETCH_LEAD / 4][SKETCH_ROWS][4];
    float bias[SKETCH_ROWS];
    uint16_t lead_scale[SKETCH_ROWS], step[SKETCH_ROWS];  // float16
};

static constexpr size_t sketch_tile_bytes(size_t columns) { return columns / 8 * SKETCH_ROWS + sizeof(SketchFactors); }

// A record is one row's step as a float, then its levels: bits 2q and 2q + 1 of the bytes are the qth quarter of them.
static constexpr size_t sketch_record_bytes(size_t columns) { return sizeof(float) + columns / 4; }

// A row scores `bias + lead_scale * (lead . query.lead) + step * (unit * sum + offset)`, where `sum` adds the entries
// that its signs pick from `tables`.
struct SketchQuery {
    Quantised lead;
    const int8_t* tables;  // [columns / 4][16], from 0 to 31
    float unit, offset;
};

}  // namespace gemlet
