// Dividing attention among threads: by blocks of queries, and when those are too few, by pages as well.
#include <algorithm>

#include "executor.h"

namespace gemlet {
namespace {

// Queries that pass over a page together: enough to hide reading it, few enough that their totals stay in L2.
constexpr int BLOCK_QUERIES = 96;

constexpr size_t MOST_PARTIAL_BYTES = 64 << 20;

int group_of(const Op& op) { return op.width / (op.kv.heads * op.kv.dim); }

}  // namespace

std::vector<Executor::QueryBlock> Executor::query_blocks(const Op& op) const {
    const Step& step = *step_;
    const int rows = step.counts[op.level], most = std::max(1, BLOCK_QUERIES / group_of(op));
    std::vector<QueryBlock> blocks;
    for (int first = 0, last; first < rows; first = last) {
        int low = step.low(op.kv.kind, first), high = 0;
        for (last = first; last < std::min(rows, first + most) && step.owners[last] == step.owners[first]; ++last) {
            low = std::min(low, step.low(op.kv.kind, last));
            high = std::max(high, step.high(op.kv.kind, last));
        }
        for (int head = 0; head < op.kv.heads; ++head) {
            blocks.push_back({first, last, head, low / PAGE, (high - 1) / PAGE + 1});
        }
    }
    // The longest first, so that threads finish together.
    const auto work = [](const QueryBlock& block) { return (block.last - block.first) * (block.high - block.low); };
    std::stable_sort(blocks.begin(), blocks.end(), [&](const auto& a, const auto& b) { return work(a) > work(b); });
    return blocks;
}

void Executor::run_attention(const Op& op) {
    std::vector<QueryBlock> blocks = query_blocks(op);
    const size_t stride = partial_floats(op.kv.dim), threads = pool_.threads();
    const auto queries_of = [&](const QueryBlock& block) { return (block.last - block.first) * group_of(op); };
    size_t floats = 0, pages = 0;
    for (QueryBlock& block : blocks) {
        block.partials_at = floats;
        floats += size_t(block.high - block.low) * queries_of(block) * stride;
        pages += block.high - block.low;
    }
    if (threads == 1 || blocks.size() >= 4 * threads || floats * sizeof(float) > MOST_PARTIAL_BYTES) {
        return pool_.run(blocks.size(), [&](size_t index, int thread) {
            attend_pages(op, blocks[index], blocks[index].low, blocks[index].high, nullptr, thread);
        });
    }

    float* partials = workspace_.reserve<float>(floats);
    struct Task {
        const QueryBlock* block;
        int first, last;  // pages, and later queries
    };
    std::vector<Task> tasks;
    for (const QueryBlock& block : blocks) {
        for (int first = block.low, count; first < block.high; first += count, pages -= count) {
            count = std::min(int(pages / (2 * threads)) + 1, block.high - first);
            tasks.push_back({&block, first, first + count});
        }
    }
    pool_.run(tasks.size(), [&](size_t index, int thread) {
        const auto [block, first, last] = tasks[index];
        float* at = partials + block->partials_at + size_t(first - block->low) * queries_of(*block) * stride;
        attend_pages(op, *block, first, last, at, thread);
    });

    tasks.clear();
    for (const QueryBlock& block : blocks) {
        const int queries = queries_of(block), share = std::max(1, 64 / (block.high - block.low));
        for (int first = 0; first < queries; first += share) {
            tasks.push_back({&block, first, std::min(queries, first + share)});
        }
    }
    pool_.run(tasks.size(), [&](size_t index, int) {
        const auto [block, first, last] = tasks[index];
        for (int query = first; query < last; ++query) {
            float* total = partials + block->partials_at + query * stride;
            for (int page = 1; page < block->high - block->low; ++page) {
                kernels_.merge(total, total + size_t(page) * queries_of(*block) * stride, op.kv.dim);
            }
            write_attended(op, *block, query, total);
        }
    });
}

// Leaves each page's partials in `partials`; or if that is null, merges them and writes the block's result.
void Executor::attend_pages(const Op& op, const QueryBlock& block, int low, int high, float* partials, int thread) {
    const KvPlace& kv = op.kv;
    const int group = group_of(op), count = (block.last - block.first) * group;
    const size_t stride = partial_floats(kv.dim);
    const size_t tiles = round_up(count, QUERY_TILE) / QUERY_TILE, tile_floats = rounded_query_floats(kv.dim);
    const size_t floats = size_t(count) * kv.dim;
    float* totals = scratch_[thread].reserve<float>((count + QUERY_TILE) * stride + floats + tiles * tile_floats);
    float *fresh = totals + count * stride, *queries = fresh + QUERY_TILE * stride, *rounded = queries + floats;
    for (int row = block.first; row < block.last; ++row) {
        const float* from = row_of(op.x, row) + block.head * group * kv.dim;
        std::transform(from, from + group * kv.dim, queries + size_t(row - block.first) * group * kv.dim,
                       [scale = op.a](float q) { return q * scale; });
    }
    if (!partials) std::fill_n(totals, count * stride, 0.0f);

    const bool words = kv.type == KvType::I16;
    for (int first = 0; words && first < count; first += QUERY_TILE) {
        kernels_.round_queries(queries + size_t(first) * kv.dim, std::min(QUERY_TILE, count - first), kv.dim,
                               reinterpret_cast<uint8_t*>(rounded + first / QUERY_TILE * tile_floats));
    }

    for (int page = low; page < high; ++page) {
        const uint8_t* head = step_->table(kv.kind, block.first).page(page) + kv.head_offset(block.head);
        for (int first = 0; first < count; first += QUERY_TILE) {
            const int size = std::min(QUERY_TILE, count - first);
            int lows[QUERY_TILE], highs[QUERY_TILE];
            bool seen = false;
            for (int q = 0, row = block.first + first / group, member = first % group; q < size; ++q) {
                lows[q] = std::clamp(step_->low(kv.kind, row) - page * PAGE, 0, PAGE);
                highs[q] = std::clamp(step_->high(kv.kind, row) - page * PAGE, 0, PAGE);
                if (++member == group) member = 0, ++row;
                seen |= lows[q] < highs[q];
            }
            if (!seen && !partials) continue;
            float* out = partials ? partials + (size_t(page - low) * count + first) * stride : fresh;
            const float* tile = words ? rounded + first / QUERY_TILE * tile_floats : queries + size_t(first) * kv.dim;
            kernels_.attend_page({kv.type, head, tile, size, kv.dim, lows, highs, op.b, out});
            for (int q = 0; q < size && !partials; ++q) {
                kernels_.merge(totals + (first + q) * stride, fresh + q * stride, kv.dim);
            }
        }
    }
    for (int query = 0; query < count && !partials; ++query) write_attended(op, block, query, totals + query * stride);
}

void Executor::write_attended(const Op& op, const QueryBlock& block, int query, const float* total) {
    const int group = group_of(op), dim = op.kv.dim;
    float* out = row_of(op.out, block.first + query / group) + (block.head * group + query % group) * dim;
    const float inverse = 1 / total[round_up(dim, PAD) + 1];
    for (int d = 0; d < dim; ++d) out[d] = total[d] * inverse;
}

}  // namespace gemlet
