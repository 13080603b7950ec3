#include "step.h"

#include <algorithm>

namespace gemlet {
namespace {

void check_tokens(const Step& step, const Program& program) {
    require(step.tokens.size == step.rows(), "a token is needed for each row");
    require(!step.supplied_rows.size || step.supplied_rows.size == step.rows(), "supplied rows do not fit");
    for (size_t row = 0; row < step.rows(); ++row) {
        // A program that only looks tokens up has no vocabulary, and reads row 0 for a token past its table.
        const bool known = !program.vocabulary || step.tokens[row] < program.vocabulary;
        require(step.tokens[row] >= 0 && known, "token outside the vocabulary");
        if (program.vocabulary && step.supplied_rows.size && step.supplied_rows[row] >= 0) {
            require(size_t(step.supplied_rows[row]) < step.supplied.size / program.embedding_width,
                    "supplied row out of range");
        }
    }
}

void check_pages(const Step& step, int kind, size_t page_bytes) {
    require(step.owners.size == step.rows() && step.key_ranges.size == 2 * KINDS * step.rows(),
            "an owner and key ranges are needed for each row");
    for (const auto& table : step.tables) {
        require(table[kind].first >= 0 && table[kind].first < 1 << 24, "page number out of range");
        for (const Buffer* page : table[kind].pages) require(page && page->size() >= page_bytes, "page too small");
    }
    for (size_t row = 0; row < step.rows(); ++row) {
        require(step.owners[row] >= 0 && size_t(step.owners[row]) < step.tables.size(), "owner out of range");
        const int low = step.low(kind, row), high = step.high(kind, row), position = step.positions[row];
        require(low <= position && position < high && step.table(kind, row).covers(low, high), "keys without a page");
    }
}

void check_adapters(const Step& step) {
    require(step.owners.size == step.rows(), "an owner is needed for each row");
    for (size_t row = 0; row < step.rows(); ++row) {
        require(step.owners[row] >= 0 && size_t(step.owners[row]) < step.adapters.size(), "owner out of range");
    }
}

}  // namespace

void Step::check(const Program& program) const {
    require(counts.size() == size_t(program.levels), "a count is needed for each level");
    require(std::is_sorted(counts.rbegin(), counts.rend()) && counts.back() >= 0 && counts[0] <= 1 << 20,
            "counts out of order");
    require(inputs.size() == program.input_widths.size(), "wrong number of inputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
        require(inputs[i].size == rows() * program.input_widths[i], "input does not fit");
    }
    require(!program.reads_positions || positions.size == rows(), "a position is needed for each row");
    if (program.reads_tokens) check_tokens(*this, program);
    if (!adapters.empty()) check_adapters(*this);
    for (int kind = 0; kind < KINDS; ++kind) {
        if (program.page_bytes[kind]) check_pages(*this, kind, program.page_bytes[kind]);
    }
}

}  // namespace gemlet
