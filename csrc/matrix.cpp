#include "matrix.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace gemlet {
namespace {

Type type_named(const std::string& name) {
    for (const Format& format : FORMATS) {
        if (name == format.name) return Type(&format - FORMATS);
    }
    throw std::invalid_argument("unknown tensor type " + name);
}

// Moves bit 4j + b to bit 8b + j, where one shift and one mask reach it.
uint32_t regroup_fifth_bits(uint32_t bits) {
    const auto swap = [&](uint32_t mask, int distance) {
        const uint32_t differing = (bits ^ bits >> distance) & mask;
        bits ^= differing | differing << distance;
    };
    // Each exchanges two digits of the bits' five-digit positions; together they rotate the position by two.
    swap(0x0a0a0a0a, 3);
    swap(0x00cc00cc, 6);
    swap(0x0000f0f0, 12);
    swap(0x0000ff00, 8);
    return bits;
}

// From the file's order of 52 planes (low nibbles, high bits, scales) to the one that kernels/blocks.h describes.
template <int ROWS> void regroup_six_bits(uint8_t* planes) {
    uint32_t from[52][STRIP], to[52][STRIP] = {};
    std::memcpy(from, planes, sizeof from);
    std::memcpy(to, from[48], 4 * sizeof *to);
    for (int sub = 0; sub < 8; ++sub) {
        for (int j = 0; j < 8; ++j) {
            const uint32_t *low = from[16 * (sub / 4) + 8 * (sub % 2) + j], *high = from[32 + 8 * (sub / 4) + j];
            uint32_t(*const words)[STRIP] = to + 4 + 6 * sub;
            for (int row = 0; row < ROWS; ++row) {
                const uint32_t nibbles = low[row] >> 2 * (sub & 2) & 0x0f0f0f0f;
                const uint32_t quad = nibbles | (high[row] >> 2 * (sub % 4) & 0x03030303) << 4;
                if (j < 6) words[j][row] = quad;
                for (int k = 0; j >= 6 && k < 3; ++k) words[3 * (j - 6) + k][row] |= (quad >> 2 * k & 0x03030303) << 6;
            }
        }
    }
    std::memcpy(planes, to, sizeof to);
}

template <class Unit> void transpose(uint8_t* planes, const uint8_t* raw, int units, size_t row_bytes, int rows) {
    for (int unit = 0; unit < units; ++unit) {
        for (int row = 0; row < rows; ++row) {
            std::memcpy(planes + (unit * STRIP + row) * sizeof(Unit), raw + row * row_bytes + unit * sizeof(Unit),
                        sizeof(Unit));
        }
    }
}

template <int ROWS> void pack(Type type, uint8_t* strip, const uint8_t* raw, size_t row_bytes) {
    const Format format = format_of(type);
    if (type == Type::F32) return transpose<uint32_t>(strip, raw, int(row_bytes / 4), row_bytes, ROWS);
    if (!is_quantised(type)) return transpose<uint16_t>(strip, raw, int(row_bytes / 2), row_bytes, ROWS);
    for (size_t at = 0; at < row_bytes; at += format.bytes) {
        uint8_t *block = strip + at * STRIP, *words = block + words_in_strip(format);
        transpose<uint32_t>(words, raw + at + format.words_at, format.words, row_bytes, ROWS);
        transpose<uint16_t>(block + halves_in_strip(format), raw + at + format.halves_at, format.halves, row_bytes,
                            ROWS);
        if (type == Type::Q6_K) regroup_six_bits<ROWS>(words);
        if (type == Type::Q5_0 || type == Type::Q5_1) {
            uint32_t* fifth = reinterpret_cast<uint32_t*>(words);
            for (int row = 0; row < ROWS; ++row) fifth[row] = regroup_fifth_bits(fifth[row]);
        }
    }
}

template <class To, class From> To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// The bits of a float16, moved into those of a float32, stand for the same number divided by this.
constexpr float HALF_BIAS = 0x1p112f;

void widen_block(Type type, const uint8_t* raw, float (&values)[32]) {
    if (type == Type::F32) return void(std::memcpy(values, raw, sizeof values));
    uint16_t halves[32];
    std::memcpy(halves, raw, sizeof halves);
    if (type == Type::BF16) {
        for (int i = 0; i < 32; ++i) values[i] = bits_as<float>(uint32_t(halves[i]) << 16);
        return;
    }
    for (int i = 0; i < 32; ++i) {
        const uint32_t half = halves[i], not_finite = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
        values[i] = bits_as<float>((half & 0x8000) << 16 | (half & 0x7fff) << 13 | not_finite) * HALF_BIAS;
    }
}

// Scales are rounded up, so no level passes 127. One that float16 cannot hold becomes NaN, which a step reports.
void round_blocks_to_q8(Type type, const uint8_t* raw, size_t blocks, uint8_t* out) {
    for (; blocks--; raw += 32 * format_of(type).bytes, out += format_of(Type::Q8_0).bytes) {
        float values[32];
        widen_block(type, raw, values);
        int32_t peak = 0;  // as integers, NaN is the greatest
        for (int i = 0; i < 32; ++i) peak = std::max(peak, bits_as<int32_t>(values[i]) & 0x7fffffff);
        const uint32_t rounded = (bits_as<uint32_t>(bits_as<float>(peak) / 127 / HALF_BIAS) + 0x1fff) >> 13;
        const uint16_t scale = rounded < 0x7c00 ? uint16_t(rounded) : 0x7e00;
        const float inverse = scale ? 1 / (bits_as<float>(uint32_t(scale) << 13) * HALF_BIAS) : 0;
        uint8_t levels[32];
        for (int i = 0; i < 32; ++i) levels[i] = uint8_t(bits_as<uint32_t>(values[i] * inverse + 0x1.8p23f));
        std::memcpy(out, &scale, sizeof scale);
        std::memcpy(out + sizeof scale, levels, sizeof levels);
    }
}

}  // namespace

void read_exactly(int descriptor, uint8_t* to, size_t bytes, uint64_t offset) {
    while (bytes) {
        const ssize_t got = pread(descriptor, to, bytes, off_t(offset));
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) throw ReadError(got ? std::strerror(errno) : "the file has become shorter");
        to += got, bytes -= got, offset += got;
    }
}

Matrix::Matrix(Source source) : source_(std::move(source)), stored_(type_named(source_.type)), type_(stored_) {
    const Format& format = format_of(type_);
    require(rows() > 0 && rows() <= MAX_WIDTH && columns() > 0 && columns() <= MAX_WIDTH, "matrix size out of range");
    require(slices() > 0 && slices() <= 1 << 16, "expert count out of range");
    require(columns() % format.values == 0, "a matrix row is not a whole number of blocks");
    require(source_.row_order.empty() || source_.row_order.size() == size_t(rows()), "row order has the wrong length");
    for (int row : source_.row_order) require(row >= 0 && row < rows(), "row order out of range");
    held_bytes_ = row_bytes_ = size_t(columns()) / format.values * format.bytes;
    loaded_.resize(slices());
}

size_t Matrix::loaded_bytes() const {
    return (slices() - std::count(loaded_.begin(), loaded_.end(), nullptr)) * slice_bytes();
}

void Matrix::prefer_int16(const Kernels& kernels) {
    require(!quantised() && !loaded_bytes(), "only floats that are not loaded yet can be rounded");
    round_to_int16_ = kernels.round_to_int16;
}

void Matrix::round_to_q8() {
    require(!quantised() && !int16() && !loaded_bytes(), "only floats that are not loaded yet can be rounded");
    require(columns() % 32 == 0, "a matrix row is not a whole number of blocks");
    type_ = Type::Q8_0;
    held_bytes_ = size_t(columns()) / 32 * format_of(type_).bytes;
}

void Matrix::read(uint8_t* to, size_t bytes, uint64_t offset) const {
    read_exactly(source_.descriptor, to, bytes, source_.offset + offset);
}

void Matrix::read_strip(uint8_t* to, int slice, int first_row) const {
    const int count = std::min(STRIP, rows() - first_row);
    const uint64_t start = slice * source_.slice_stride;
    std::memset(to + count * row_bytes_, 0, (STRIP - count) * row_bytes_);
    if (source_.row_order.empty()) return read(to, count * row_bytes_, start + first_row * row_bytes_);
    for (int row = 0; row < count; ++row) {
        read(to + row * row_bytes_, row_bytes_, start + source_.row_order[first_row + row] * row_bytes_);
    }
}

Strips Matrix::load(Pool& pool, int slice, bool lasting) {
    const size_t strip_bytes = this->strip_bytes();
    if (!loaded_[slice]) {
        const size_t bytes = slice_bytes();
        std::shared_ptr<uint8_t> packed = lasting ? pool.stretches().allocate(bytes) : allocate_briefly(bytes);
        // Tasks of about a huge page each, so that two threads seldom fault on the same one.
        const size_t strips = round_up(rows(), STRIP) / STRIP;
        const size_t share = std::clamp<size_t>((2 << 20) / strip_bytes, 1, strips / pool.threads() + 1);
        pool.run(round_up(strips, share) / share, [&](size_t task, int) {
            std::vector<uint8_t> raw(STRIP * row_bytes_), floats(int16() ? raw.size() : 0);
            std::vector<uint8_t> blocks(type_ != stored_ ? strip_bytes : 0);
            for (size_t strip = task * share; strip < std::min(strips, (task + 1) * share); ++strip) {
                read_strip(raw.data(), slice, int(strip * STRIP));
                uint8_t* to = packed.get() + strip * strip_bytes;
                if (type_ != stored_) round_blocks_to_q8(stored_, raw.data(), STRIP * (columns() / 32), blocks.data());
                pack<STRIP>(type_, int16() ? floats.data() : to, (type_ != stored_ ? blocks : raw).data(), held_bytes_);
                if (int16()) round_to_int16_({type_, floats.data(), 0, columns()}, to);
            }
        });
        loaded_[slice] = std::move(packed);
    }
    return {int16() ? Type::I16 : type_, loaded_[slice].get(), strip_bytes, columns()};
}

void Matrix::read_row(const Kernels& kernels, int row, int first, int count, float* out, Buffer& scratch) const {
    const Format& format = format_of(stored_);
    const size_t skipped = first / format.values;
    const size_t blocks = round_up(first + count, format.values) / format.values - skipped;
    const size_t bytes = blocks * format.bytes, columns = blocks * format.values;
    const size_t floats_at = round_up(bytes, 64), strip_at = floats_at + float_row_bytes(columns);
    uint8_t* raw = scratch.reserve(strip_at + STRIP * bytes);
    read(raw, bytes, row * row_bytes_ + skipped * format.bytes);
    pack<1>(stored_, raw + strip_at, raw, bytes);
    kernels.decode({stored_, raw + strip_at, 0, int(columns)}, 0, {raw + floats_at, 0, 1});
    std::memcpy(out, raw + floats_at + first % format.values * sizeof(float), count * sizeof(float));
}

}  // namespace gemlet
