// The kernels of one instruction set. They trust their arguments: `Program` has checked them.
#pragma once

#include "layout.h"

namespace gemlet {

// Functions of one row. `x` and `y` are the operands, `a` and `b` constants. Those up to `Silu` may work in place.
enum class RowFunction {
    Add,
    Multiply,
    MultiplyByFirst,  // x * y[0]
    Scale,            // x * a
    Clamp,            // to [a, b]
    Tanh,
    Gelu,
    Silu,
    Centre,
    Sparsify,        // max(0, x - mean - a * deviation)
    RmsNorm,         // of each `group` columns, with epsilon a, times y[:group]
    MatchMagnitude,  // to that of y, with floor a
    Rope,            // y: `y_width` cosines and sines
    Quantise,
    RoundToInt16,  // the input of an I16 matrix
};

struct RowCall {
    RowFunction function;
    int width, y_width, group;
    float a, b;
};

// `count` rows, `stride` bytes apart.
struct Rows {
    uint8_t* data;
    size_t stride;
    int count;

    // Always inlined, since kernel objects built for different CPUs must not share any function.
    __attribute__((always_inline)) Rows part(int first, int size) const { return {data + first * stride, stride, size}; }
};

constexpr int QUERY_TILE = 12;

// A tile's queries for I16 pages: a step for each, then pairs of 16-bit levels as [dim / 2][QUERY_TILE].
static constexpr size_t rounded_query_floats(size_t dim) { return (1 + (dim + 1) / 2) * QUERY_TILE; }

// Up to QUERY_TILE queries against one head of one page.
struct PageCall {
    KvType type;
    const uint8_t* head;
    const void* queries;  // already scaled: [count][dim] floats, or for I16 what `round_queries` makes of those
    int count, dim;
    const int *low, *high;  // [count]: the page's slots that each query sees; may be empty
    float cap;
    float* partials;  // [count][partial_floats(dim)]
};

struct Kernels {
    const char* name;

    // out[t][r - first] = matrix[r] . in[t] for rows r in [first, last), both multiples of PAD. `in` holds
    // `Quantised` blocks if the matrix is quantised, else floats. The bits of a result depend on nothing else.
    void (*multiply)(const Strips& matrix, int first, int last, Rows in, Rows out);

    // out[t][r] = a.scale * (a[r] . in[t]) for r below the rank.
    void (*narrow)(const Narrowing& a, Rows in, Rows out);

    // As `multiply` for F32 or F16, but adds to `out`.
    void (*widen)(const Strips& b, int first, int last, Rows in, Rows out);

    // Rows [first, first + out.count) of a matrix as floats.
    void (*decode)(const Strips& matrix, int first, Rows out);

    // Operands are padded to PAD floats.
    void (*row)(const RowCall& call, void* out, const float* x, const float* y);

    void (*store_kv)(KvType type, uint8_t* head, int slot, const float* key, const float* value, int dim);
    void (*round_queries)(const float* queries, int count, int dim, uint8_t* rounded);
    void (*attend_page)(const PageCall& call);
    void (*merge)(float* total, const float* partial, int dim);

    // Scores the SKETCH_ROWS rows of a tile. Returns a bit for each that reaches `floor`.
    uint64_t (*scan)(const uint8_t* tile, int columns, const SketchQuery& query, float floor, float* scores);

    // The dot product of a record's levels with `query`, each quarter of which is padded with zeros to 64 bytes.
    int (*refine)(const uint8_t* levels, int columns, const int8_t* query);

    // Writes one strip of floats as a strip of I16. Null if this instruction set would multiply that no faster.
    void (*round_to_int16)(const Strips& floats, uint8_t* strip);
};

}  // namespace gemlet
