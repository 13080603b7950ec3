// Low-rank changes to matrices. They are a step's data and no part of a program, so each sequence can bring its own.
#pragma once

#include <unordered_map>

#include "matrix.h"

namespace gemlet {

// Adds `b * (a * x)` to a product. Both are laid out as layout.h says.
struct LowRank {
    Narrowing a;
    Strips b;
};

class Adapter {
  public:
    // Copies `factors`: `a` and then `b`, in 16-bit floats if `half`. Not while a step is using this adapter.
    void add(std::shared_ptr<Matrix> matrix, bool half, int rank, float scale, const uint8_t* factors, size_t bytes);

    // Null if the matrix is not changed.
    const LowRank* find(const Matrix& matrix) const {
        const auto found = entries_.find(&matrix);
        return found == entries_.end() ? nullptr : &found->second.low_rank;
    }

  private:
    struct Entry {
        LowRank low_rank;
        std::shared_ptr<uint8_t> factors;
        std::shared_ptr<Matrix> matrix;  // held so that no other can take its address
    };

    std::unordered_map<const Matrix*, Entry> entries_;
    Stretches stretches_{32 << 20};
};

}  // namespace gemlet
