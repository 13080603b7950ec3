// Dividing matrix products, dense and of experts, among threads.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "executor.h"

namespace gemlet {

void Executor::run_products(const Stage& stage) {
    products_.clear();
    for (const Op& op : stage) {
        // An image's thousands of rows go in pieces, or every small task would stream all of them from memory.
        const int count = step_->counts[op.level], pieces = (count + 383) / 384;
        for (int piece = 0; piece < pieces; ++piece) {
            const int first = count * piece / pieces, size = count * (piece + 1) / pieces - first;
            const auto part = [&](Rows all) { return Rows{all.data + first * all.stride, all.stride, size}; };
            products_.push_back({op.matrices[0]->load(pool_), op.matrices.back()->load(pool_), op.width,
                                 part(rows_of(op.x, op.level)), part(rows_of(op.out, op.level)),
                                 op.code == Code::Gated, op.function, op.quantise});
        }
    }
    multiply_all();
}

// Tasks shrink as the work runs out: long sequential reads first, and an even finish.
void Executor::multiply_all() {
    const auto row_cost = [](const Product& p) { return size_t(p.first.columns) * (p.in.count + 3) * (1 + p.gated); };
    constexpr size_t LEAST_COST = 1 << 17;  // about 2 microseconds
    size_t left = 0;
    for (const Product& product : products_) left += round_up(product.rows, PAD) * row_cost(product);
    product_tasks_.clear();
    for (const Product& product : products_) {
        const size_t cost = row_cost(product), rows = round_up(product.rows, PAD);
        for (size_t first = 0, count; first < rows; first += count) {
            const size_t share = std::max(left / (2 * pool_.threads()), LEAST_COST);
            count = std::min(round_up(share / cost + 1, product.in.count == 1 ? 2 * PAD : PAD), rows - first);
            product_tasks_.push_back({&product, int(first), int(first + count)});
            left -= count * cost;
        }
    }
    pool_.run(product_tasks_.size(), [&](size_t index, int thread) {
        const ProductTask& task = product_tasks_[index];
        const Product& product = *task.product;
        if (product.gated) return multiply_gated(task, thread);
        const Rows out{product.out.data + task.first * sizeof(float), product.out.stride, product.out.count};
        kernels_.multiply(product.first, task.first, task.last, product.in, out);
    });
}

// In pieces small enough that gate and up never leave the cache.
void Executor::multiply_gated(const ProductTask& task, int thread) {
    const Product& product = *task.product;
    const int tokens = product.in.count, piece = tokens <= 8 ? 2048 : 128;
    const size_t stride = (2 * piece + 16) * sizeof(float);  // not a power of two, which would crowd a few cache sets
    uint8_t* scratch = scratch_[thread].reserve(tokens * stride);
    for (int first = task.first; first < task.last; first += piece) {
        const int width = std::min(piece, task.last - first);
        kernels_.multiply(product.first, first, first + width, product.in, {scratch, stride, tokens});
        kernels_.multiply(product.second, first, first + width, product.in,
                          {scratch + piece * sizeof(float), stride, tokens});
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
        products_.clear();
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
