// Replays programs on a pool. Its parts are in executor.cpp (row-local stages), products.cpp and attend.cpp.
#pragma once

#include <functional>
#include <mutex>

#include "step.h"

namespace gemlet {

class Executor {
  public:
    Executor(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads), scratch_(threads) {}

    // `result` is [counts.back()][program.result_width]. `before_stage` may throw, which abandons the step.
    void run(const Program& program, const Step& step, float* result, const std::function<void()>& before_stage = {});

    void load(Matrix& matrix);

    // `out` is [rows][columns].
    void decode(Matrix& matrix, float* out);

    // For work that is no program: calls `work(kernels, pool)` while nothing else uses them.
    template <class Work> auto lend(Work work) {
        std::lock_guard lock(mutex_);
        return work(kernels_, pool_);
    }

  private:
    // out = first * in, or with `gated` out = activation(first * in) * (second * in).
    struct Product {
        Strips first, second;
        int rows;
        Rows in, out;
        bool gated = false;
        RowFunction activation = RowFunction::Gelu;
        bool quantise = false;
        size_t first_change = 0, last_change = 0;  // its part of `changes_`
    };

    // What an adapter adds to a few neighbouring rows of a product, the first of which is row `first` of its `in`.
    struct Change {
        const LowRank* low_rank;
        bool to_second;
        int first;
        Rows in;
        size_t narrowed_at;  // bytes into `narrowed_`
    };

    // Rows [first, last) of a product's matrices.
    struct ProductTask {
        const Product* product;
        int first, last;
    };

    // The queries of rows [first, last), all of one sequence, that share a KV head; against pages [low, high).
    struct QueryBlock {
        int first, last, head, low, high;
        size_t partials_at = 0;  // when pages are spread over threads: [pages][queries][partial_floats]
    };

    Rows rows_of(int slot, int level) const { return {slots_[slot], program_->slot_bytes[slot], step_->counts[level]}; }
    float* row_of(int slot, size_t row) const {
        return reinterpret_cast<float*>(slots_[slot] + row * program_->slot_bytes[slot]);
    }

    void run_rows(const Stage& stage);
    void run_row(const Op& op, int row, int thread);

    void begin_products();
    void run_products(const Stage& stage);
    void run_experts(const Op& op);
    void multiply_all();
    void multiply_gated(const ProductTask& task, int thread);
    void note_changes(Product& product, const Op& op, int first_row);
    Rows narrowed(const Change& change) const;
    void add_changes(const Product& product, bool to_second, int first, int last, Rows out);

    void run_attention(const Op& op);
    std::vector<QueryBlock> query_blocks(const Op& op) const;
    void attend_pages(const Op& op, const QueryBlock& block, int low, int high, float* partials, int thread);
    void write_attended(const Op& op, const QueryBlock& block, int query, const float* total);

    const Kernels& kernels_;
    Pool pool_;
    std::mutex mutex_;
    Buffer arena_, workspace_, narrowed_;
    std::vector<Buffer> scratch_;  // by thread

    // Valid during `run`.
    const Program* program_ = nullptr;
    const Step* step_ = nullptr;
    std::vector<uint8_t*> slots_;
    Strips embedding_{};
    std::vector<Product> products_;
    std::vector<ProductTask> product_tasks_;
    std::vector<Change> changes_;
    size_t narrowed_bytes_ = 0;
    alignas(64) std::atomic<size_t> changes_narrowed_{0};
};

}  // namespace gemlet
