// A recorded definition: stages of ops over numbered slots, each slot holding one value for every row of a step.
// All operands are checked here, so that no recording, and hence no file, can make a kernel stray.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "matrix.h"

namespace gemlet {

enum class Code {
    // Row-local: any number of these make one stage, and each row passes through them all in turn.
    Function,  // `function` of x, and of y or else `constants`
    Input,     // the step's input number `start`
    Embed,     // the token's row of matrix 0, times a, unless the step supplies one
    Lookup,    // columns from `start` of the token's row of matrix 0, read from its file
    Turns,     // cosines and sines of the position times `constants`
    Columns,   // of x, from `start`
    Route,     // the best `width / 2` of x as pairs (index, softmax weight * constants[index])
    KvWrite,   // keys x and values y
    // Products: those of one stage must not depend on each other.
    Linear,  // matrix 0 times x
    Gated,   // function(matrix 0 times x) * (matrix 1 times x), quantised if `quantise`
    // A stage each.
    Attend,   // queries x, scale a, cap b
    Experts,  // x through the slices of matrices 0 (gate), 1 (up) and 2 (down) that routes y name
};

// Where a layer's keys and values lie in the pages of its kind.
struct KvPlace {
    int kind = 0;
    size_t offset = 0;
    int heads = 0, dim = 0;
    KvType type = KvType::F16;

    size_t head_offset(int head) const { return offset + head * kv_head_bytes(type, dim); }
};

constexpr int KINDS = 2;

struct Op {
    Code code = Code::Function;
    RowFunction function = RowFunction::Add;
    int level = 0;                 // runs on the first `counts[level]` rows
    int out = -1, x = -1, y = -1;  // slots
    int width = 0;                 // of the result; for KvWrite, of each operand
    int y_width = 0, group = 0, start = 0;
    float a = 0, b = 0;
    bool quantise = false;
    std::vector<float> constants;
    std::vector<std::shared_ptr<Matrix>> matrices;
    KvPlace kv;
};

using Stage = std::vector<Op>;

struct Program {
    // The result is `result_width` floats in slot `result`, for the rows of the last level.
    Program(std::vector<size_t> slot_bytes, std::vector<Stage> stages, int levels, int result, int result_width);

    std::vector<size_t> slot_bytes;  // per row
    std::vector<Stage> stages;
    int levels, result, result_width;

    // What a step must bring.
    size_t page_bytes[KINDS] = {};
    std::vector<int> input_widths;
    int vocabulary = 0, embedding_width = 0;
    bool reads_tokens = false, reads_positions = false;

  private:
    void check(Op& op);
    void check_function(Op& op) const;
    void check_products(const Op& op) const;
    void check_kv(const Op& op);
    void check_slot(int slot, size_t bytes) const;
};

inline bool is_row_local(Code code) { return code < Code::Linear; }
inline bool is_product(Code code) { return code == Code::Linear || code == Code::Gated; }

}  // namespace gemlet
