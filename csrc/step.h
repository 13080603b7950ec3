// The run-time data of one pass through a program.
#pragma once

#include <array>
#include <vector>

#include "adapter.h"
#include "program.h"

namespace gemlet {

template <class T> struct Span {
    const T* data = nullptr;
    size_t size = 0;

    const T& operator[](size_t index) const { return data[index]; }
};

// Consecutive pages of one sequence, from page number `first`.
struct PageRun {
    int first;
    std::vector<Buffer*> pages;

    bool covers(int64_t low, int64_t high) const {
        return low >= int64_t(first) * PAGE && high <= (first + int64_t(pages.size())) * PAGE;
    }
    uint8_t* page(int number) const { return pages[number - first]->data(); }
};

struct Step {
    std::vector<int> counts;  // rows by level; never increases
    Span<int32_t> tokens, positions, owners;
    Span<int32_t> key_ranges;  // [KINDS][low, high][rows]
    std::vector<std::array<PageRun, KINDS>> tables;
    Span<int32_t> supplied_rows;
    Span<float> supplied;
    std::vector<Span<float>> inputs;
    std::vector<const Adapter*> adapters;  // by owner, null for none; or empty

    size_t rows() const { return counts[0]; }
    int low(int kind, size_t row) const { return key_ranges[2 * kind * rows() + row]; }
    int high(int kind, size_t row) const { return key_ranges[(2 * kind + 1) * rows() + row]; }
    const PageRun& table(int kind, size_t row) const { return tables[owners[row]][kind]; }

    // Throws unless every index that `program` will follow stays in bounds.
    void check(const Program& program) const;
};

}  // namespace gemlet
