#include "shortlist.h"

#include <cmath>
#include <limits>

namespace gemlet {
namespace {

// A tile's sums are 16 bits wide, and each four columns add at most this.
constexpr int TABLE_TOP = 31;

template <class T> uint8_t* bytes_of(T* data) { return reinterpret_cast<uint8_t*>(data); }

void keep_best(std::vector<Ranked>& entries, size_t keep) {
    if (entries.size() <= keep) return;
    bring_best_forward(entries.data(), entries.size(), keep);
    entries.resize(keep);
}

// Calls `work(index, first, last)` on the pool for pieces that cover [0, size(index)) for each index below `count`.
template <class Size, class Work> void run_pieces(Pool& pool, size_t count, Size size, Work work) {
    const size_t pieces = pool.threads() == 1 ? 1 : (2 * pool.threads() + count - 1) / count;
    pool.run(count * pieces, [&](size_t task, int) {
        const size_t index = task / pieces, piece = task % pieces, total = size(index);
        work(index, total * piece / pieces, total * (piece + 1) / pieces);
    });
}

}  // namespace

Shortlist::Shortlist(std::shared_ptr<Matrix> head, float cap, float inverse_cap, float benefit)
    : head_(std::move(head)), cap_(cap), inverse_cap_(inverse_cap), benefit_(benefit) {
    require(width() % 32 == 0 && columns() > 0 && columns() / 4 * TABLE_TOP < 1 << 16, "no sketch has this width");
}

uint64_t Shortlist::read(Pool& pool, int descriptor, uint64_t offset) {
    constexpr size_t TASK = 2 << 20, PIECE = 256 << 10;  // a huge page, and what is still in the cache after a read
    Buffer sketch(bytes() + 64);                         // `refine` reads past a record
    sketch.prefer_huge_pages();
    std::atomic<uint64_t> checksum{0};
    pool.run(round_up(bytes(), TASK) / TASK, [&](size_t task, int) {
        uint64_t sum = 0;
        for (size_t at = task * TASK; at < std::min(bytes(), (task + 1) * TASK); at += PIECE) {
            const size_t count = std::min(PIECE, bytes() - at);
            read_exactly(descriptor, sketch.data() + at, count, offset + at);
            const uint64_t* words = reinterpret_cast<const uint64_t*>(sketch.data());
            for (size_t n = at / 8, end = (at + count) / 8; n < end; ++n) sum += words[n] * (2 * n + 1);
        }
        checksum += sum;
    });
    sketch_ = std::move(sketch);
    return checksum;
}

void Shortlist::search(const Kernels& kernels, Pool& pool, const float* hidden, std::vector<Search>& searches) {
    require(sketch_.data(), "the sketch has not been read");
    for (Search& search : searches) {
        require(search.scanned > 0 && search.refined > 0, "a pass must keep some rows");
        for (int32_t id : search.also) require(id >= 0 && id < rows(), "token out of range");
    }
    const size_t count = searches.size();
    if (!count) return;
    const Strips head = head_->load(pool);
    while (states_.size() < count) states_.emplace_back();

    project(kernels, pool, hidden, int(count));
    pool.run(count, [&](size_t index, int) {
        State& state = states_[index];
        prepare_query(kernels, state, &projected_[index * width()]);
        mark_eligible(state, searches[index]);
        state.finds.resize(pool.threads());
        for (Finds& finds : state.finds) finds.count = 0;
        state.floor = -std::numeric_limits<float>::infinity();
        state.input.resize(head_->input_bytes());
        if (head_->quantised()) {
            kernels.row({RowFunction::Quantise, width(), 0, 0, 0, 0}, state.input.data(), hidden + index * width(), {});
        } else {
            std::memcpy(state.input.data(), hidden + index * width(), width() * sizeof(float));
        }
    });

    constexpr size_t SHARE = 64;  // tiles; every search sees a tile while it is in the cache
    pool.run(round_up(tiles(), SHARE) / SHARE, [&](size_t task, int thread) {
        for (size_t tile = task * SHARE; tile < std::min(tiles(), (task + 1) * SHARE); ++tile) {
            for (size_t i = 0; i < count; ++i) scan(kernels, tile, states_[i], searches[i].scanned, thread);
        }
    });
    pool.run(count, [&](size_t index, int) {
        State& state = states_[index];
        const float floor = state.floor;
        size_t total = 0;
        for (const Finds& finds : state.finds) total += finds.count;
        state.best.resize(total);
        total = 0;
        for (const Finds& finds : state.finds) {
            for (size_t i = 0; i < finds.count; ++i) {
                state.best[total] = finds.entries[i];
                total += score_of(finds.entries[i]) >= floor;
            }
        }
        state.best.resize(total);
        keep_best(state.best, searches[index].scanned);
    });

    run_pieces(
        pool, count, [&](size_t index) { return states_[index].best.size(); },
        [&](size_t index, size_t first, size_t last) { refine(kernels, states_[index], first, last); });
    pool.run(count, [&](size_t index, int) {
        Search& search = searches[index];
        keep_best(states_[index].best, search.refined);
        for (Ranked entry : states_[index].best) search.ids.push_back(int32_t(row_of(entry)));
        for (int32_t id : search.also) {
            if (!search.allowed || search.allowed[id]) search.ids.push_back(id);
        }
        std::sort(search.ids.begin(), search.ids.end());
        search.ids.erase(std::unique(search.ids.begin(), search.ids.end()), search.ids.end());
        search.logits.resize(round_up(search.ids.size(), PAD));
    });

    run_pieces(
        pool, count, [&](size_t index) { return searches[index].ids.size(); },
        [&](size_t i, size_t first, size_t last) { rescore(kernels, head, states_[i], searches[i], first, last); });
    for (size_t index = 0; index < count; ++index) finish(kernels, states_[index], searches[index]);
}

void Shortlist::project(const Kernels& kernels, Pool& pool, const float* hidden, int count) {
    const size_t width = this->width(), stride = width * sizeof(float);
    const float* mean = reinterpret_cast<const float*>(sketch_.data());
    centred_.resize(count * width);
    projected_.resize(count * width);
    for (size_t at = 0; at < count * width; at += width) {
        for (size_t i = 0; i < width; ++i) centred_[at + i] = hidden[at + i] - mean[i];
    }
    const Strips projection{Type::F16, sketch_.data() + projection_at(), STRIP * width * 2, int(width)};
    run_pieces(
        pool, 1, [&](size_t) { return width / PAD; },
        [&](size_t, size_t first, size_t last) {
            kernels.multiply(projection, int(first * PAD), int(last * PAD), {bytes_of(centred_.data()), stride, count},
                             {bytes_of(projected_.data() + first * PAD), stride, count});
        });
}

// In steps, a weight is 4 * sign bit + level - 3.5. The scan takes it for 4 * sign bit - 2, and `refine` adds the rest.
void Shortlist::prepare_query(const Kernels& kernels, State& state, float* projected) const {
    const int columns = this->columns();
    const float* x = projected + SKETCH_LEAD;
    float squares = 0, lead_squares = 0;
    for (int i = 0; i < SKETCH_LEAD; ++i) lead_squares += projected[i] * projected[i];
    for (int i = 0; i < columns; ++i) squares += x[i] * x[i];
    state.finite = std::isfinite(squares + lead_squares);
    if (!state.finite) std::fill_n(projected, width(), squares = 0);
    kernels.row({RowFunction::Quantise, SKETCH_LEAD, 0, 0, 0, 0}, &state.query.lead, projected, nullptr);

    float peak = 1e-20f, widest = 1e-20f;
    for (int i = 0; i < columns; i += 4) {
        float span = 0;
        for (int k = 0; k < 4; ++k) span += std::abs(x[i + k]), peak = std::max(peak, std::abs(x[i + k]));
        widest = std::max(widest, span);
    }

    // An entry is the sum of the columns whose bits are set, moved so that the middle of its table is 15.5.
    state.tables.resize(columns / 4 * 16);
    const float per_unit = (TABLE_TOP - 0.01f) / widest;
    for (int i = 0; i < columns; i += 4) {
        const float a = x[i] * per_unit / 2, b = x[i + 1] * per_unit / 2;
        const float c = x[i + 2] * per_unit / 2, d = x[i + 3] * per_unit / 2;
        const float low[4] = {-a - b, a - b, b - a, a + b}, high[4] = {-c - d, c - d, d - c, c + d};
        int8_t table[16];
        for (int bits = 0; bits < 16; ++bits) table[bits] = int8_t(low[bits % 4] + high[bits / 4] + 16.0f);
        std::memcpy(&state.tables[4 * i], table, sizeof table);
    }
    const float benefit = benefit_ * std::sqrt(squares);
    state.query.tables = state.tables.data();
    state.query.unit = 4 / per_unit;
    state.query.offset = benefit - state.query.unit * (TABLE_TOP / 2.0f) * float(columns / 4);

    const size_t quarter = columns / 4, stride = round_up(quarter, 64);
    state.fine.assign(4 * stride, 0);
    state.fine_unit = peak / 127;
    int total = 0;
    for (size_t field = 0; field < 4; ++field) {
        for (size_t i = 0; i < quarter; ++i) {
            const int level = int(x[field * quarter + i] / state.fine_unit + 128.5f) - 128;
            state.fine[field * stride + i] = int8_t(level);
            total += level;
        }
    }
    state.fine_offset = -1.5f * float(total) * state.fine_unit - benefit;
}

void Shortlist::mark_eligible(State& state, const Search& search) const {
    const size_t rows = this->rows();
    state.eligible.assign(tiles(), search.allowed ? 0 : ~uint64_t(0));
    if (search.allowed) {
        for (size_t row = 0; row < rows; row += 8) {
            uint64_t flags = 0;
            row + 8 <= rows ? std::memcpy(&flags, search.allowed + row, 8)
                            : std::memcpy(&flags, search.allowed + row, rows - row);
            // The product gathers the lowest bit of each byte in its top byte.
            state.eligible[row / 64] |= (flags & 0x0101010101010101) * 0x0102040810204080 >> 56 << row % 64;
        }
    }
    if (rows % 64) state.eligible.back() &= (uint64_t(1) << rows % 64) - 1;
    for (int32_t id : search.also) state.eligible[id / 64] &= ~(uint64_t(1) << id % 64);
}

// Threads see different floors from run to run, but none is above the score of the `keep`th best row, so the best
// `keep` of all their finds are always the same.
void Shortlist::scan(const Kernels& kernels, size_t tile, State& state, size_t keep, int thread) const {
    if (!state.eligible[tile]) return;
    float scores[SKETCH_ROWS];
    const uint8_t* data = sketch_.data() + tiles_at() + tile * sketch_tile_bytes(columns());
    const float floor = state.floor.load(std::memory_order_relaxed);
    uint64_t passed = kernels.scan(data, columns(), state.query, floor, scores) & state.eligible[tile];
    if (!passed) return;

    Finds& finds = state.finds[thread];
    if (finds.entries.size() < finds.count + SKETCH_ROWS) finds.entries.resize(2 * finds.count + SKETCH_ROWS);
    Ranked *const entries = finds.entries.data(), *next = entries + finds.count;
    for (; passed; passed &= passed - 1) {
        const int row = __builtin_ctzll(passed);
        *next++ = ranked(scores[row], uint32_t(tile * SKETCH_ROWS + row));
    }
    finds.count = next - entries;
    if (finds.count < 2 * keep) return;
    bring_best_forward(entries, finds.count, keep);
    finds.count = keep;
    state.floor.store(std::max(state.floor.load(), score_of(entries[keep - 1])), std::memory_order_relaxed);
}

void Shortlist::refine(const Kernels& kernels, State& state, size_t first, size_t last) const {
    constexpr size_t AHEAD = 24;
    const size_t size = sketch_record_bytes(columns());
    const uint8_t* records = sketch_.data() + records_at();
    for (size_t i = first; i < last; ++i) {
        if (i + AHEAD < last) {
            const uint8_t* coming = records + row_of(state.best[i + AHEAD]) * size;
            for (size_t line = 0; line < size + 63; line += 64) {
                __builtin_prefetch(coming + std::min(line, size - 1), 0, 1);
            }
        }
        const uint32_t row = row_of(state.best[i]);
        float step;
        std::memcpy(&step, records + row * size, sizeof step);
        const int sum = kernels.refine(records + row * size + sizeof step, columns(), state.fine.data());
        const float change = step * (float(sum) * state.fine_unit + state.fine_offset);
        state.best[i] = ranked(score_of(state.best[i]) + change, row);
    }
}

// With the head's own kernel, so with its bits. That kernel takes strips in pairs, but they may be any distance apart.
void Shortlist::rescore(const Kernels& kernels, const Strips& head, State& state, Search& search, size_t first,
                        size_t last) const {
    static_assert(PAD == 2 * STRIP);
    const auto strip_of = [&](size_t i) { return size_t(search.ids[i] / STRIP); };
    while (first < last) {
        const size_t one = strip_of(first);
        size_t other = one, end = first;
        for (; end < last && (other == one || strip_of(end) == other); ++end) other = strip_of(end);
        float logits[PAD];
        const Strips pair{head.type, head.data + one * head.strip_bytes, (other - one) * head.strip_bytes, width()};
        kernels.multiply(pair, 0, PAD, {state.input.data(), 0, 1}, {bytes_of(logits), 0, 1});
        for (; first < end; ++first) {
            search.logits[first] = logits[search.ids[first] % STRIP + (strip_of(first) == one ? 0 : STRIP)];
        }
    }
}

void Shortlist::finish(const Kernels& kernels, const State& state, Search& search) const {
    const auto apply = [&](RowFunction function, float a) {
        kernels.row({function, int(search.ids.size()), 0, 0, a, 0}, search.logits.data(), search.logits.data(), {});
    };
    if (cap_ != 0) {
        apply(RowFunction::Scale, inverse_cap_);
        apply(RowFunction::Tanh, 0);
        apply(RowFunction::Scale, cap_);
    }
    search.logits.resize(search.ids.size());
    if (!state.finite) std::fill(search.logits.begin(), search.logits.end(), std::nanf(""));
}

}  // namespace gemlet
