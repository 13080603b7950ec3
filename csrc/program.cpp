#include "program.h"

#include <algorithm>

namespace gemlet {

Program::Program(std::vector<size_t> slot_bytes_, std::vector<Stage> stages_, int levels, int result, int result_width)
    : slot_bytes(std::move(slot_bytes_)), stages(std::move(stages_)), levels(levels), result(result),
      result_width(result_width) {
    require(levels > 0 && result_width > 0, "a program needs a result");
    for (size_t bytes : slot_bytes) require(bytes % 16 == 0 && bytes <= 8 * size_t(MAX_WIDTH), "bad slot size");
    check_slot(result, float_row_bytes(result_width));
    for (Stage& stage : stages) {
        require(!stage.empty(), "empty stage");
        const Code first = stage[0].code;
        for (Op& op : stage) {
            require(is_row_local(first) ? is_row_local(op.code)
                                        : is_product(first) ? is_product(op.code) : stage.size() == 1,
                    "ops that cannot share a stage");
            check(op);
        }
    }
}

void Program::check_slot(int slot, size_t bytes) const {
    require(slot >= 0 && size_t(slot) < slot_bytes.size() && slot_bytes[slot] >= bytes, "operand does not fit its slot");
}

void Program::check(Op& op) {
    require(op.level >= 0 && op.level < levels, "level out of range");
    require(op.width > 0 && op.width <= MAX_WIDTH && op.start >= 0 && op.start <= MAX_WIDTH, "width out of range");
    const size_t matrices = op.code == Code::Experts ? 3
                            : op.code == Code::Gated ? 2
                                                     : op.code == Code::Linear || op.code == Code::Embed ||
                                                           op.code == Code::Lookup;
    require(op.matrices.size() == matrices, "wrong number of matrices");
    for (const auto& matrix : op.matrices) require(bool(matrix), "missing matrix");

    const bool quantises = op.code == Code::Function ? op.function == RowFunction::Quantise
                                                     : op.code == Code::Gated && op.quantise;
    require(!quantises || op.width % 32 == 0, "only whole blocks can be quantised");
    if (op.code != Code::KvWrite) check_slot(op.out, quantises ? quantised_row_bytes(op.width) : float_row_bytes(op.width));

    switch (op.code) {
        case Code::Function:
            return check_function(op);
        case Code::Input:
            require(size_t(op.start) == input_widths.size(), "inputs must be read in order");
            return input_widths.push_back(op.width);
        case Code::Embed:
            require(op.matrices[0]->columns() == op.width && !vocabulary, "embedding does not fit");
            vocabulary = op.matrices[0]->rows();
            embedding_width = op.width;
            reads_tokens = true;
            return;
        case Code::Lookup:
            reads_tokens = true;
            return require(op.start + op.width <= op.matrices[0]->columns(), "columns beyond the table");
        case Code::Turns:
            reads_positions = true;
            return require(2 * op.constants.size() == size_t(op.width), "frequencies do not fit");
        case Code::Columns:
            return check_slot(op.x, float_row_bytes(op.start + op.width));
        case Code::Route:
            require(op.width % 2 == 0 && size_t(op.width / 2) <= op.constants.size(), "more routes than experts");
            return check_slot(op.x, float_row_bytes(op.constants.size()));
        case Code::KvWrite:
        case Code::Attend:
            return check_kv(op);
        case Code::Linear:
        case Code::Gated:
        case Code::Experts:
            return check_products(op);
    }
}

void Program::check_function(Op& op) const {
    check_slot(op.x, float_row_bytes(op.width));
    int y_width = 0;
    switch (op.function) {
        case RowFunction::Add:
        case RowFunction::Multiply:
        case RowFunction::MatchMagnitude:
            y_width = op.width;
            break;
        case RowFunction::MultiplyByFirst:
            y_width = 1;
            break;
        case RowFunction::RmsNorm:
        case RowFunction::Rope:
            require(op.group > 0 && op.width % op.group == 0, "groups do not fill the row");
            y_width = op.function == RowFunction::Rope ? op.y_width : op.group;
            require(y_width > 0 && y_width % op.group == 0, "turns do not fill their groups");
            break;
        default:
            require(op.y < 0, "operand that is not used");
    }
    if (op.y >= 0) return check_slot(op.y, float_row_bytes(y_width));
    require(op.constants.size() == size_t(y_width), "constants do not fit");
    op.constants.resize(round_up(y_width, PAD));
}

void Program::check_products(const Op& op) const {
    const Matrix &first = *op.matrices[0], &last = *op.matrices.back();
    check_slot(op.x, first.input_bytes());
    require(last.rows() == op.width, "product does not fit");
    if (op.code == Code::Linear) return;
    const Matrix& up = *op.matrices[1];
    require(op.function == RowFunction::Gelu || op.function == RowFunction::Silu, "not an activation");
    require(up.rows() == first.rows() && up.columns() == first.columns() && up.quantised() == first.quantised(),
            "gate and up differ");
    if (op.code == Code::Gated) return;
    require(last.columns() == up.rows() && up.slices() == first.slices() && last.slices() == first.slices(),
            "experts differ");
    require(op.y_width > 0 && op.y_width % 2 == 0, "routes come in pairs");
    check_slot(op.y, float_row_bytes(op.y_width));
}

void Program::check_kv(const Op& op) {
    const KvPlace& kv = op.kv;
    require(kv.kind >= 0 && kv.kind < KINDS && kv.offset % 64 == 0 && kv.offset < size_t(1) << 40, "bad KV place");
    require(kv.heads > 0 && kv.heads <= 1024 && kv.dim > 0 && kv.dim <= 4096, "heads out of range");
    const int keys = kv.heads * kv.dim;
    require(op.code == Code::Attend ? op.width % keys == 0 : op.width == keys, "heads do not fill the row");
    check_slot(op.x, float_row_bytes(op.width));
    if (op.code == Code::KvWrite) check_slot(op.y, float_row_bytes(op.width));
    page_bytes[kv.kind] = std::max(page_bytes[kv.kind], kv.head_offset(kv.heads));
    reads_positions = true;
}

}  // namespace gemlet
