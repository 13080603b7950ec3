#include "executor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace gemlet {
namespace {

void route(const Op& op, const float* scores, float* pairs) {
    const int chosen = op.width / 2, count = int(op.constants.size());
    const auto taken = [&](int expert, int so_far) {
        for (int k = 0; k < so_far; ++k) {
            if (pairs[2 * k] == float(expert)) return true;
        }
        return false;
    };
    float sum = 0;
    for (int k = 0; k < chosen; ++k) {
        int best = -1;
        for (int expert = 0; expert < count; ++expert) {
            if ((best < 0 || scores[expert] > scores[best]) && !taken(expert, k)) best = expert;
        }
        pairs[2 * k] = float(best);
        sum += pairs[2 * k + 1] = std::exp(scores[best] - scores[int(pairs[0])]);
    }
    for (int k = 0; k < chosen; ++k) pairs[2 * k + 1] *= op.constants[int(pairs[2 * k])] / sum;
}

}  // namespace

void Executor::load(Matrix& matrix) {
    std::lock_guard lock(mutex_);
    matrix.load(pool_);
}

void Executor::decode(Matrix& matrix, float* out) {
    std::lock_guard lock(mutex_);
    const Strips strips = matrix.load(pool_, 0, false);
    pool_.run(round_up(matrix.rows(), PAD) / PAD, [&](size_t task, int) {
        const int first = int(task * PAD);
        const size_t stride = matrix.columns() * sizeof(float);
        uint8_t* to = reinterpret_cast<uint8_t*>(out) + first * stride;
        kernels_.decode(strips, first, {to, stride, std::min(PAD, matrix.rows() - first)});
    });
}

void Executor::run(const Program& program, const Step& step, float* result, const std::function<void()>& before_stage) {
    std::lock_guard lock(mutex_);
    program_ = &program;
    step_ = &step;

    size_t total = 0;
    for (size_t bytes : program.slot_bytes) total += round_up(bytes * step.rows(), 64) + GUARD;
    uint8_t* next = arena_.reserve(total);
    slots_.clear();
    for (size_t bytes : program.slot_bytes) {
        slots_.push_back(std::exchange(next, next + round_up(bytes * step.rows(), 64) + GUARD));
        forbid(next - GUARD, GUARD);
    }

    for (const Stage& stage : program.stages) {
        if (before_stage) before_stage();
        const Op& first = stage[0];
        if (is_row_local(first.code)) {
            run_rows(stage);
        } else if (is_product(first.code)) {
            run_products(stage);
        } else if (step.counts[first.level]) {
            first.code == Code::Attend ? run_attention(first) : run_experts(first);
        }
    }
    const size_t width = program.result_width;
    pool_.run(step.counts.back(), [&](size_t row, int) {
        std::memcpy(result + row * width, row_of(program.result, row), width * sizeof(float));
    });
}

void Executor::run_rows(const Stage& stage) {
    int rows = 0;
    for (const Op& op : stage) {
        rows = std::max(rows, step_->counts[op.level]);
        if (op.code == Code::Embed) embedding_ = op.matrices[0]->load(pool_);
    }
    // The keys of 16 neighbouring tokens share their cache lines, so a task takes that many when it can.
    const int share = std::clamp(rows / pool_.threads(), 1, STRIP);
    pool_.run(round_up(rows, share) / share, [&](size_t task, int thread) {
        for (int row = int(task) * share; row < std::min(rows, int(task + 1) * share); ++row) {
            for (const Op& op : stage) {
                if (row < step_->counts[op.level]) run_row(op, row, thread);
            }
        }
    });
}

void Executor::run_row(const Op& op, int row, int thread) {
    const Step& step = *step_;
    const size_t width = op.width;
    float* out = op.code == Code::KvWrite ? nullptr : row_of(op.out, row);
    switch (op.code) {
        case Code::Function:
            return kernels_.row({op.function, op.width, op.y_width, op.group, op.a, op.b}, out, row_of(op.x, row),
                                op.y >= 0 ? row_of(op.y, row) : op.constants.data());
        case Code::Input:
            std::copy_n(&step.inputs[op.start][row * width], width, out);
            return;
        case Code::Embed:
            if (step.supplied_rows.size && step.supplied_rows[row] >= 0) {
                std::copy_n(&step.supplied[step.supplied_rows[row] * width], width, out);
                return;
            }
            kernels_.decode(embedding_, step.tokens[row], {reinterpret_cast<uint8_t*>(out), 0, 1});
            return kernels_.row({RowFunction::Scale, op.width, 0, 0, op.a, 0}, out, out, nullptr);
        case Code::Lookup: {
            const Matrix& table = *op.matrices[0];
            const int token = step.tokens[row] < table.rows() ? step.tokens[row] : 0;
            return table.read_row(kernels_, token, op.start, op.width, out, scratch_[thread]);
        }
        case Code::Turns:
            for (size_t i = 0; i < width / 2; ++i) {
                const float angle = float(step.positions[row]) * op.constants[i];
                out[i] = std::cos(angle);
                out[width / 2 + i] = std::sin(angle);
            }
            return;
        case Code::Columns:
            std::copy_n(row_of(op.x, row) + op.start, width, out);
            return;
        case Code::Route:
            return route(op, row_of(op.x, row), out);
        case Code::KvWrite: {
            const KvPlace& kv = op.kv;
            uint8_t* page = step.table(kv.kind, row).page(step.positions[row] / PAGE);
            for (int head = 0; head < kv.heads; ++head) {
                kernels_.store_kv(kv.type, page + kv.head_offset(head), step.positions[row] % PAGE,
                                  row_of(op.x, row) + head * kv.dim, row_of(op.y, row) + head * kv.dim, kv.dim);
            }
            return;
        }
        default:
            return;
    }
}

}  // namespace gemlet
