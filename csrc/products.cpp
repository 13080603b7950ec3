// Dividing matrix products, dense and of experts, among threads, and adding what adapters change in them.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "executor.h"

namespace gemlet {

constexpr int FEW_TOKENS = 12;  // up to which a product waits for memory more than for arithmetic

void Executor::begin_products() {
    products_.clear();
    changes_.clear();
    narrowed_bytes_ = 0;
}

void Executor::run_products(const Stage& stage) {
    begin_products();
    for (const Op& op : stage) {
        // An image's thousands of rows go in pieces, or every small task would stream all of them from memory.
        const int count = step_->counts[op.level], pieces = (count + 383) / 384;
        for (int piece = 0; piece < pieces; ++piece) {
            const int first = count * piece / pieces, size = count * (piece + 1) / pieces - first;
            products_.push_back({op.matrices[0]->load(pool_), op.matrices.back()->load(pool_), op.width,
                                 rows_of(op.x, op.level).part(first, size), rows_of(op.out, op.level).part(first, size),
                                 op.code == Code::Gated, op.function, op.quantise});
            if (!step_->adapters.empty()) note_changes(products_.back(), op, first);
        }
    }
    multiply_all();
}

void Executor::note_changes(Product& product, const Op& op, int first_row) {
    constexpr int MOST_ROWS = 24;  // of one task
    const auto adapter_of = [&](int row) { return step_->adapters[step_->owners[first_row + row]]; };
    product.first_change = changes_.size();
    for (int first = 0, last; first < product.in.count; first = last) {
        const Adapter* adapter = adapter_of(first);
        const int limit = std::min(first + MOST_ROWS, product.in.count);
        for (last = first + 1; last < limit && adapter_of(last) == adapter;) ++last;
        for (size_t matrix = 0; adapter && matrix < op.matrices.size(); ++matrix) {
            if (const LowRank* low_rank = adapter->find(*op.matrices[matrix])) {
                changes_.push_back({low_rank, matrix == 1, first, product.in.part(first, last - first), narrowed_bytes_});
                narrowed_bytes_ += (last - first) * float_row_bytes(low_rank->a.rank);
            }
        }
    }
    product.last_change = changes_.size();
}

Rows Executor::narrowed(const Change& change) const {
    return {narrowed_.data() + change.narrowed_at, float_row_bytes(change.low_rank->a.rank), change.in.count};
}

// `out` holds rows [first, last) of the first or second matrix's own product.
void Executor::add_changes(const Product& product, bool to_second, int first, int last, Rows out) {
    if (product.first_change == product.last_change) return;
    // Tasks start in order, so those that narrow are running or done. They are shorter than the product just made.
    while (changes_narrowed_.load(std::memory_order_acquire) < changes_.size()) std::this_thread::yield();
    for (size_t index = product.first_change; index < product.last_change; ++index) {
        const Change& change = changes_[index];
        if (change.to_second != to_second) continue;
        kernels_.widen(change.low_rank->b, first, last, narrowed(change), out.part(change.first, change.in.count));
    }
}

// Tasks shrink as the work runs out: long sequential reads first, and an even finish. Each round deals out a part of
// what is left in equal shares. That part is larger for a few tokens, where starting a new stream of weights is costly.
void Executor::multiply_all() {
    const auto row_cost = [](const Product& p) { return size_t(p.first.columns) * (p.in.count + 3) * (1 + p.gated); };
    constexpr size_t LEAST_COST = 1 << 18;  // about 3 microseconds
    size_t left = 0, in_round = 0, share = 0;
    for (const Product& product : products_) left += round_up(product.rows, PAD) * row_cost(product);
    product_tasks_.clear();
    for (const Product& product : products_) {
        const size_t cost = row_cost(product), rows = round_up(product.rows, PAD);
        for (size_t first = 0, count; first < rows; first += count) {
            if (in_round <= share / 4) {
                in_round = product.in.count <= FEW_TOKENS ? left * 3 / 4 : left / 2;
                share = in_round / pool_.threads();
            }
            const size_t wanted = std::max(std::min(share, in_round), LEAST_COST) / cost + 1;
            count = std::min(round_up(wanted, product.in.count == 1 ? 2 * PAD : PAD), rows - first);
            product_tasks_.push_back({&product, int(first), int(first + count)});
            left -= count * cost;
            in_round -= std::min(in_round, count * cost);
        }
    }
    narrowed_.reserve(narrowed_bytes_);
    changes_narrowed_.store(0, std::memory_order_relaxed);
    pool_.run(changes_.size() + product_tasks_.size(), [&](size_t index, int thread) {
        if (index < changes_.size()) {
            const Change& change = changes_[index];
            kernels_.narrow(change.low_rank->a, change.in, narrowed(change));
            changes_narrowed_.fetch_add(1, std::memory_order_release);
            return;
        }
        const ProductTask& task = product_tasks_[index - changes_.size()];
        const Product& product = *task.product;
        if (product.gated) return multiply_gated(task, thread);
        const Rows out{product.out.data + task.first * sizeof(float), product.out.stride, product.out.count};
        kernels_.multiply(product.first, task.first, task.last, product.in, out);
        add_changes(product, false, task.first, task.last, out);
    });
}

// In pieces small enough that gate and up never leave the cache.
void Executor::multiply_gated(const ProductTask& task, int thread) {
    const Product& product = *task.product;
    const int tokens = product.in.count, piece = tokens <= FEW_TOKENS ? 2048 : 128;
    const size_t stride = (2 * piece + 16) * sizeof(float);  // not a power of two, which would crowd a few cache sets
    uint8_t* scratch = scratch_[thread].reserve(tokens * stride);
    const Rows gates{scratch, stride, tokens}, ups{scratch + piece * sizeof(float), stride, tokens};
    for (int first = task.first; first < task.last; first += piece) {
        const int width = std::min(piece, task.last - first);
        kernels_.multiply(product.first, first, first + width, product.in, gates);
        kernels_.multiply(product.second, first, first + width, product.in, ups);
        add_changes(product, false, first, first + width, gates);
        add_changes(product, true, first, first + width, ups);
        const auto apply = [&](RowFunction function, void* out, const float* x, const float* y) {
            kernels_.row({function, width, 0, 0, 0, 0}, out, x, y);
        };
        for (int token = 0; token < tokens; ++token) {
            float* gate = reinterpret_cast<float*>(scratch + token * stride);
            uint8_t* out = product.out.data + token * product.out.stride;
            apply(product.activation, gate, gate, nullptr);
            if (product.quantise) {
                apply(RowFunction::Multiply, gate, gate, gate + piece);
                apply(RowFunction::Quantise, out + quantised_row_bytes(first), gate, nullptr);
            } else {
                apply(RowFunction::Multiply, out + first * sizeof(float), gate, gate + piece);
            }
        }
    }
}

// Each row is copied once per chosen expert, sorted by expert, so that an expert is one ordinary product.
void Executor::run_experts(const Op& op) {
    Matrix &gate = *op.matrices[0], &up = *op.matrices[1], &down = *op.matrices[2];
    const size_t rows = step_->counts[op.level], chosen = op.y_width / 2, copies = rows * chosen;
    const auto pair = [&](size_t copy) { return row_of(op.y, copy / chosen) + copy % chosen * 2; };

    std::vector<size_t> starts(gate.slices() + 1), places(copies);
    for (size_t copy = 0; copy < copies; ++copy) {
        require(*pair(copy) >= 0 && *pair(copy) < float(gate.slices()), "route to no expert");
        places[copy] = starts[size_t(*pair(copy)) + 1]++;
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());

    const size_t in_bytes = gate.input_bytes(), hidden_bytes = down.input_bytes(), out_bytes = float_row_bytes(op.width);
    uint8_t* outs = workspace_.reserve(copies * (out_bytes + hidden_bytes + in_bytes));
    uint8_t *hidden = outs + copies * out_bytes, *ins = hidden + copies * hidden_bytes;
    for (size_t copy = 0; copy < copies; ++copy) {
        places[copy] += starts[size_t(*pair(copy))];
        std::memcpy(ins + places[copy] * in_bytes, row_of(op.x, copy / chosen), in_bytes);
    }

    for (bool gated : {true, false}) {
        begin_products();
        for (int expert = 0; expert < gate.slices(); ++expert) {
            const int count = int(starts[expert + 1] - starts[expert]);
            if (!count) continue;
            const auto part = [&](uint8_t* all, size_t bytes) { return Rows{all + starts[expert] * bytes, bytes, count}; };
            if (gated) {
                products_.push_back({gate.load(pool_, expert), up.load(pool_, expert), gate.rows(), part(ins, in_bytes),
                                     part(hidden, hidden_bytes), true, op.function, down.quantised()});
            } else {
                products_.push_back(
                    {down.load(pool_, expert), {}, op.width, part(hidden, hidden_bytes), part(outs, out_bytes)});
            }
        }
        multiply_all();
    }

    pool_.run(rows, [&](size_t row, int) {
        float* sum = row_of(op.out, row);
        std::fill_n(sum, op.width, 0.0f);
        for (size_t copy = row * chosen; copy < (row + 1) * chosen; ++copy) {
            const float *term = reinterpret_cast<float*>(outs + places[copy] * out_bytes), weight = pair(copy)[1];
            for (int i = 0; i < op.width; ++i) sum[i] += weight * term[i];
        }
    });
}

}  // namespace gemlet
