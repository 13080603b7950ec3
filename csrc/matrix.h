// Weights, read from a file into strips. They are read and not mapped, so they exist once in memory and a file that
// shrinks gives an error instead of a signal.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "buffer.h"
#include "kernels.h"
#include "pool.h"

namespace gemlet {

struct ReadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* what) {
    if (!condition) throw std::invalid_argument(what);
}

// Throws `ReadError` if the bytes cannot all be had.
void read_exactly(int descriptor, uint8_t* to, size_t bytes, uint64_t offset);

constexpr int MAX_WIDTH = 1 << 24;

// `slices` matrices (experts) of one shape in a file that the caller keeps open.
struct Source {
    int descriptor;
    uint64_t offset;
    std::string type;
    int rows, columns;
    int slices;
    uint64_t slice_stride;
    std::vector<int> row_order;  // the stored row of each row; empty if they are the same
};

class Matrix {
  public:
    // Reads nothing yet.
    explicit Matrix(Source source);
    Matrix(const Matrix&) = delete;

    int rows() const { return source_.rows; }
    int columns() const { return source_.columns; }
    int slices() const { return source_.slices; }
    bool quantised() const { return is_quantised(type_); }
    size_t input_bytes() const { return quantised() ? quantised_row_bytes(columns()) : float_row_bytes(columns()); }
    size_t loaded_bytes() const;

    // Makes `load` round these floats to I16, if `kernels` gain by that. The matrix then serves only for products.
    void prefer_int16(const Kernels& kernels);
    bool int16() const { return round_to_int16_; }

    // Makes `load` round these floats to Q8_0, whose blocks must divide a row. It too then serves only for products.
    void round_to_q8();

    // Reads the slice unless it is in memory already. Memory that is not `lasting` is returned with the matrix.
    Strips load(Pool& pool, int slice = 0, bool lasting = true);

    // Columns [first, first + count) of one row, straight from the file. For tables too large to be worth loading.
    void read_row(const Kernels& kernels, int row, int first, int count, float* out, Buffer& scratch) const;

  private:
    void read(uint8_t* to, size_t bytes, uint64_t offset) const;
    void read_strip(uint8_t* to, int slice, int first_row) const;
    size_t strip_bytes() const { return int16() ? int16_words(columns()) * INT16_PLANE : STRIP * held_bytes_; }
    size_t slice_bytes() const { return round_up(rows(), PAD) / STRIP * strip_bytes(); }

    Source source_;
    Type stored_, type_;             // in the file, and in memory
    size_t row_bytes_, held_bytes_;  // of a row, likewise
    decltype(Kernels::round_to_int16) round_to_int16_ = nullptr;
    std::vector<std::shared_ptr<uint8_t>> loaded_;  // by slice
};

}  // namespace gemlet
