// Products in 16-bit integers, for float matrices that 8 bits would round too coarsely. x86 multiplies twice as many
// of these per instruction as it does floats.
//
// The scale of a block of weights or activations keeps its length, as a vector, under the square root of 2^31. No dot
// product of two blocks can then overflow 32 bits (Cauchy-Schwarz), and a typical value still has about 4,000 levels.
#pragma once

// Each lane adds the products of its two weights with the same two activations.
INLINE void add_int16_pairs(vu& sum, vu w, vu a) {
#if defined(TARGET_AVX512) && defined(TARGET_VNNI)
    sum = (vu)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)w, (__m512i)a);
#elif defined(TARGET_VNNI)
    sum = (vu)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)a);
#elif defined(TARGET_AVX2) || defined(TARGET_AVX512)
    // Given intrinsics, GCC 12 adds into the product's register and then copies it to the sum's.
    vu product;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(a));
#else
    sum += (vu)((vi)(w << 16) >> 16) * (vu)((vi)(a << 16) >> 16) + (vu)((vi)w >> 16) * (vu)((vi)a >> 16);
#endif
}

// The scales of blocks with these sums of squares and greatest magnitudes. NaN if a block is not finite.
INLINE vf int16_scales(vf squares, vf peaks) {
    constexpr float LONGEST = 46300;  // 46,340 less what rounding can add
    vf lengths;
    for (int i = 0; i < LANES; ++i) lengths[i] = __builtin_sqrtf(squares[i]);
    const vf by_length = lengths * (1 / LONGEST), by_peak = peaks * (1.0f / 32767);
    return select(by_length > by_peak, by_length, by_peak) + 0 * squares;
}

// A block so small that its squares underflow becomes zeros.
INLINE vf int16_inverses(vf scales) { return select(scales > 1e-20f, 1 / scales, vf{}); }

// The level is in the low half of each lane.
INLINE vu int16_levels(vf v, vf inverses) { return (vu)(v * inverses + ROUNDER) & 0xffff; }

INLINE void measure(vf& squares, vf& peaks, vf v) {
    const vf size = (vf)((vu)v & 0x7fffffff);
    squares = fma(v, v, squares);
    peaks = select(size > peaks, size, peaks);
}

INLINE void round_block_to_int16(uint8_t* out, const float* x, int width) {
    vf squares{}, peaks{}, rest{};
    const int whole = width / LANES * LANES;
    for (int i = 0; i < whole; i += LANES) measure(squares, peaks, load<vf>(x + i));
    for (int i = whole; i < width; ++i) rest[i - whole] = x[i];
    measure(squares, peaks, rest);
    const vf scale = int16_scales(splat(sum_lanes(squares)), splat(max_lanes(peaks)));
    const vf inverse = int16_inverses(scale);
    store(out, scale[0]);
    // What the padding becomes does not matter, since it meets weights of zero.
    using narrow = uint16_t __attribute__((vector_size(2 * LANES)));
    for (int i = 0; i < width; i += LANES) {
        store(out + sizeof(float) + 2 * i, __builtin_convertvector(int16_levels(load<vf>(x + i), inverse), narrow));
    }
}

INLINE void round_row_to_int16(uint8_t* out, const float* x, int width) {
    for (int first = 0; first < width; first += INT16_BLOCK) {
        round_block_to_int16(out + int16_words(first) * 4, x + first, lesser(INT16_BLOCK, width - first));
    }
}

#if defined(TARGET_AVX2) || defined(TARGET_AVX512)

template <Type TYPE> void round_floats_to_int16(const Strips& floats, uint8_t* strip) {
    const PackedFloats<TYPE> packed(floats.data, 0, 0);
    for (int p = 0; p < STRIP / LANES; ++p) {
        for (int first = 0; first < floats.columns; first += INT16_BLOCK) {
            const int last = lesser(first + INT16_BLOCK, floats.columns);
            vf squares{}, peaks{};
            for (int column = first; column < last; ++column) measure(squares, peaks, packed.at(column, p));
            const vf scales = int16_scales(squares, peaks), inverses = int16_inverses(scales);
            uint8_t* plane = strip + int16_words(first) * INT16_PLANE + p * sizeof(vf);
            store(plane, scales);
            for (int column = first; column < last; column += 2) {
                const vf second = column + 1 < last ? packed.at(column + 1, p) : vf{};
                plane += INT16_PLANE;
                store(plane, int16_levels(packed.at(column, p), inverses) | int16_levels(second, inverses) << 16);
            }
        }
    }
}

void round_to_int16(const Strips& floats, uint8_t* strip) {
    with_type(floats.type, [&](auto tag) {
        constexpr Type TYPE = decltype(tag)::VALUE;
        if constexpr (!is_quantised(TYPE)) round_floats_to_int16<TYPE>(floats, strip);
    });
}

// Adds one block of `words` words to T tokens by two vectors of outputs. The second's weights lie `apart` bytes on.
template <int T>
__attribute__((noinline)) void add_int16_block(vf (&sums)[T][2], const uint8_t* weights, size_t apart,
                                               const uint8_t* in, size_t stride, size_t words) {
    vu dots[T][2] = {};
    const uint8_t *plane = weights + INT16_PLANE, *pairs = in + 4, *const end = in + 4 * words;
    do {
        const vu w[2] = {load<vu>(plane), load<vu>(plane + apart)};
        UNROLL for (int t = 0; t < T; ++t) {
            const vu a = splat_word(pairs + t * stride);
            UNROLL for (int p = 0; p < 2; ++p) add_int16_pairs(dots[t][p], w[p], a);
        }
        plane += INT16_PLANE, pairs += 4;
    } while (pairs < end);
    UNROLL for (int t = 0; t < T; ++t) {
        UNROLL for (int p = 0; p < 2; ++p) {
            const vf scales = load<vf>(weights + p * apart) * load<float>(in + t * stride);
            sums[t][p] = fma(to_float((vi)dots[t][p]), scales, sums[t][p]);
        }
    }
}

// Up to T tokens by two vectors of outputs.
template <int T> INLINE void int16_tile(const uint8_t* weights, size_t apart, size_t words, Rows in, Rows out) {
    if constexpr (T > 1) {
        if (in.count < T) return int16_tile<T - 1>(weights, apart, words, in, out);
    }
    constexpr size_t BLOCK_WORDS = int16_words(INT16_BLOCK);
    vf sums[T][2] = {};
    for (size_t word = 0; word < words; word += BLOCK_WORDS) {
        add_int16_block<T>(sums, weights + word * INT16_PLANE, apart, in.data + word * 4, in.stride,
                           lesser(BLOCK_WORDS, words - word));
    }
    for (int t = 0; t < T; ++t) __builtin_memcpy(out.data + t * out.stride, sums[t], sizeof sums[t]);
}

// Nothing is unpacked, so a tile's weights stay in L2 while all the tokens pass.
void multiply_int16(const Strips& matrix, int first, int last, Rows in, Rows out) {
    constexpr int TOKENS = LANES == 16 ? 8 : 6;
    const size_t apart = LANES == STRIP ? matrix.strip_bytes : sizeof(vu), words = int16_words(matrix.columns);
    for (int row = first; row < last; row += 2 * LANES) {
        const uint8_t* weights = matrix.data + row / STRIP * matrix.strip_bytes;
        const Rows outputs{out.data + (row - first) * sizeof(float), out.stride, out.count};
        for (int token = 0; token < in.count; token += TOKENS) {
            const int count = lesser(TOKENS, in.count - token);
            int16_tile<TOKENS>(weights, apart, words, in.part(token, count), outputs.part(token, count));
        }
    }
}

#else

// NEON multiplies no more 16-bit integers per instruction than floats, so matrices stay as they are stored.
constexpr decltype(Kernels::round_to_int16) round_to_int16 = nullptr;
INLINE void multiply_int16(const Strips&, int, int, Rows, Rows) { __builtin_trap(); }

#endif
