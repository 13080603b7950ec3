// Finds the greatest logits without reading the whole head, in three passes over ever fewer rows: a scan of one bit
// a weight, a refinement with two more, and the real weights. Only the choice of rows is approximate.
#pragma once

#include <atomic>
#include <deque>

#include "best.h"
#include "matrix.h"

namespace gemlet {

// What is wanted for one hidden state.
struct Search {
    int scanned, refined;       // how many rows the first and the second pass keep
    std::vector<int32_t> also;  // rows to add, which take none of those places
    const bool* allowed;        // [rows], or null for all
    std::vector<int32_t> ids;   // the results, by rising id
    std::vector<float> logits;
};

class Shortlist {
  public:
    // Logits are `tanh(x * inverse_cap) * cap`, unless `cap` is 0. The scan adds to each score `benefit` times its
    // row's step and the query's length, so that rows whose scores are less certain stay in the race.
    Shortlist(std::shared_ptr<Matrix> head, float cap, float inverse_cap, float benefit);

    int width() const { return head_->columns(); }
    int rows() const { return head_->rows(); }
    size_t bytes() const { return records_at() + padded_rows() * sketch_record_bytes(columns()); }

    // Reads the sketch and returns its checksum: the sum of its 64-bit words, the nth times 2n + 1.
    uint64_t read(Pool& pool, int descriptor, uint64_t offset);

    // `hidden` is [searches.size()][width].
    void search(const Kernels& kernels, Pool& pool, const float* hidden, std::vector<Search>& searches);

  private:
    // The rows that one thread has found to be among the best so far.
    struct alignas(64) Finds {
        std::vector<Ranked> entries;
        size_t count;
    };

    // The working state of one search, kept between calls for its memory.
    struct State {
        bool finite;
        SketchQuery query;
        std::vector<int8_t> tables, fine;  // `fine`: the query for `Kernels::refine`
        float fine_unit, fine_offset;
        std::vector<uint64_t> eligible;  // a bit for each row
        std::vector<Finds> finds;        // by thread
        std::vector<Ranked> best;
        std::vector<uint8_t> input;  // the hidden state as the head takes it
        std::atomic<float> floor;    // enough rows are known to score this much
    };

    // The parts of a sketch: the mean hidden state, the projection as F16 strips, the tiles, the records.
    int columns() const { return width() - SKETCH_LEAD; }
    size_t padded_rows() const { return round_up(rows(), SKETCH_ROWS); }
    size_t tiles() const { return padded_rows() / SKETCH_ROWS; }
    size_t projection_at() const { return width() * sizeof(float); }
    size_t tiles_at() const { return projection_at() + size_t(width()) * width() * 2; }
    size_t records_at() const { return tiles_at() + tiles() * sketch_tile_bytes(columns()); }

    void project(const Kernels& kernels, Pool& pool, const float* hidden, int count);
    void prepare_query(const Kernels& kernels, State& state, float* projected) const;
    void mark_eligible(State& state, const Search& search) const;
    void scan(const Kernels& kernels, size_t tile, State& state, size_t keep, int thread) const;
    void refine(const Kernels& kernels, State& state, size_t first, size_t last) const;
    void rescore(const Kernels& kernels, const Strips& head, State& state, Search& search, size_t first,
                 size_t last) const;
    void finish(const Kernels& kernels, const State& state, Search& search) const;

    std::shared_ptr<Matrix> head_;
    float cap_, inverse_cap_, benefit_;
    Buffer sketch_;
    std::vector<float> centred_, projected_;
    std::deque<State> states_;
};

}  // namespace gemlet
