// Vectors of the target's width, and the few operations that the compiler's vector extensions do not express.
#pragma once

#if defined(TARGET_AVX512)
constexpr int LANES = 16;
#elif defined(TARGET_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using vf = float __attribute__((vector_size(4 * LANES)));
using vi = int32_t __attribute__((vector_size(4 * LANES)));
using vu = uint32_t __attribute__((vector_size(4 * LANES)));
using vs = int16_t __attribute__((vector_size(4 * LANES)));
using vus = uint16_t __attribute__((vector_size(4 * LANES)));
using vb = int8_t __attribute__((vector_size(4 * LANES)));

template <class V> INLINE V load(const void* from) {
    V v;
    __builtin_memcpy(&v, from, sizeof v);
    return v;
}
template <class V> INLINE void store(void* to, V v) { __builtin_memcpy(to, &v, sizeof v); }
template <class N> INLINE N lesser(N a, N b) { return b < a ? b : a; }
template <class N> INLINE N greater(N a, N b) { return b > a ? b : a; }

INLINE vf splat(float x) { return x - vf{}; }
INLINE vu splat_word(const void* from) { return load<uint32_t>(from) + vu{}; }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf select(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

#if defined(TARGET_AVX512)

INLINE vf fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vu load_u16(const void* from) { return (vu)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
INLINE vi load_i8(const void* from) { return (vi)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE vf load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vu look_up(const int8_t* table, vu nibbles) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)nibbles);
}

#elif defined(TARGET_AVX2)

INLINE vf fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vu load_u16(const void* from) { return (vu)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
INLINE vi load_i8(const void* from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE vf load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vu look_up(const int8_t* table, vu nibbles) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)nibbles);
}

#else

INLINE vu load_u16(const void* from) {
    using narrow = uint16_t __attribute__((vector_size(2 * LANES)));
    return __builtin_convertvector(load<narrow>(from), vu);
}
INLINE vi load_i8(const void* from) {
    using narrow = int8_t __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<narrow>(from), vi);
}

#if defined(__aarch64__)

INLINE vf fma(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf load_f16(const void* from) { return (vf)vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE uint16_t to_f16(float x) {
    const __fp16 half = x;
    return load<uint16_t>(&half);
}
INLINE vu look_up(const int8_t* table, vu nibbles) { return (vu)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)nibbles); }

#else

INLINE vf fma(vf a, vf b, vf c) { return a * b + c; }
INLINE vf load_f16(const void* from) {
    const vu half = load_u16(from), bits = (half & 0x7fff) << 13;
    const vf normal = (vf)(bits + (112 << 23)), subnormal = to_float((vi)(half & 0x3ff)) * 0x1p-24f;
    const vf finite = select((vi)bits < (1 << 23), subnormal, normal);
    return (vf)((vu)select((vi)bits >= (31 << 23), (vf)(bits | 0x7f800000), finite) | (half >> 15 << 31));
}
INLINE uint16_t to_f16(float x) {
    const uint32_t sign = load<uint32_t>(&x) >> 31 << 15, bits = load<uint32_t>(&x) & 0x7fffffff;
    if (bits >= 143u << 23) return sign | (bits > 0x7f800000 ? 0x7e00 : 0x7c00);
    if (bits < 113u << 23) {
        const float rounded = load<float>(&bits) + 0.5f;  // leaves the subnormal's bits at the bottom
        return sign | (load<uint32_t>(&rounded) & 0x7ff);
    }
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
INLINE vu look_up(const int8_t* table, vu nibbles) {
    vb bytes = (vb)nibbles;
    for (int i = 0; i < 4 * LANES; ++i) bytes[i] = table[bytes[i]];
    return (vu)bytes;
}

#endif
#endif

template <class Number, int N> struct Lanes {
    typedef Number Vector __attribute__((vector_size(sizeof(Number) * N)));
};

// Folds N numbers into LEFT in a fixed tree: the upper half onto the lower, again and again.
template <class Number, int N, int LEFT = 1, class Fold> INLINE auto reduce(const void* lanes, Fold fold) {
    const Number* const upper = static_cast<const Number*>(lanes) + N / 2;
    if constexpr (N == LEFT) {
        return load<typename Lanes<Number, N>::Vector>(lanes);
    } else if constexpr (N == 2) {
        return fold(load<Number>(lanes), load<Number>(upper));
    } else {
        using Half = typename Lanes<Number, N / 2>::Vector;
        const Half folded = fold(load<Half>(lanes), load<Half>(upper));
        return reduce<Number, N / 2, LEFT>(&folded, fold);
    }
}
constexpr auto SUM = [](auto a, auto b) { return a + b; };
constexpr auto GREATER = [](auto a, auto b) { return b > a ? b : a; };

INLINE float sum_lanes(vf v) { return reduce<float, LANES>(&v, SUM); }
INLINE float max_lanes(vf v) { return reduce<float, LANES>(&v, GREATER); }

// Adding this leaves the nearest integer in the low bits of a float.
constexpr float ROUNDER = 0x1.8p23f;

// Relative error about 2e-7. Zero below -60 and level above 60, so that no product becomes subnormal. NaN stays NaN.
INLINE vf exp(vf x) {
    const vi vanishes = x < -60.0f;
    x = select(x > 60.0f, splat(60.0f), x);
    const vf shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    const vf r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    vf series = splat(1.0f / 720);
    constexpr float TERMS[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLL for (float term : TERMS) series = fma(series, r, splat(term));
    return select(vanishes, vf{}, series * (vf)(((vu)shifted + 127) << 23));
}

INLINE vf tanh(vf x) { return 1.0f - 2.0f / (exp(x + x) + 1.0f); }
