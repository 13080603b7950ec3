// Integer dot products: each lane adds the products of its four weight bytes with the same four activation bytes.
//
// Weights of up to 6 bits stay unsigned, `w + BIAS`, and a sum starts from `-BIAS * sum(activations)`. All of this
// is exact, so every instruction set finds the same integers.
#pragma once

constexpr int SIGNED = 128;  // in place of a bias: full 8-bit weights

// Stops the compiler from regrouping a chain of additions, which would spill its terms to the stack.
template <class V> INLINE void keep_in_register([[maybe_unused]] V& v) {
#if defined(TARGET_AVX512) || defined(TARGET_AVX2)
    asm("" : "+v"(v));
#endif
}

#if defined(TARGET_VNNI) || defined(TARGET_NEON_DOT)

// VNNI takes unsigned weights, so full 8-bit ones get a bias too. NEON takes signed ones, as all smaller weights are.
#if defined(TARGET_NEON_DOT)
constexpr bool SIGNED_QUADS = true;
INLINE vi add_quads(vi sum, vu w, vu a) { return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)a); }
#elif defined(TARGET_AVX512)
constexpr bool SIGNED_QUADS = false;
INLINE vi add_quads(vi sum, vu w, vu a) { return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)a); }
#else
constexpr bool SIGNED_QUADS = false;
INLINE vi add_quads(vi sum, vu w, vu a) { return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)w, (__m256i)a); }
#endif

INLINE int32_t pack_lead(int even, int odd) { return even + odd; }

template <int BIAS> struct Dot {
    using Sum = vi;
    static INLINE Sum start(const Quantised& a, int half) {
        if (BIAS == 0 || (BIAS == SIGNED && SIGNED_QUADS)) return Sum{};
        Sum lead = (BIAS == 32 && !half ? a.half_lead : a.lead) + Sum{};
        keep_in_register(lead);  // or it is scaled as a scalar, and broadcasting that costs more than a load
        if (BIAS == 32) return half ? lead + lead - a.half_lead : lead;
        return BIAS == 8 ? lead >> 1 : BIAS == 16 ? lead : lead * 8;
    }
    static INLINE Sum add(Sum sum, vu w, vu a) {
        return add_quads(sum, BIAS == SIGNED && !SIGNED_QUADS ? w ^ 0x80808080 : w, a);
    }
    static INLINE vi finish(Sum sum) { return sum; }
};

#else

// Without a four-byte instruction, products are added in pairs into 16-bit lanes. Such a lane may wrap on the way,
// but ends in range (16 products of 16 * 127, or 8 of 32 * 127), so a whole group needs just one widening.
INLINE int32_t pack_lead(int even, int odd) { return int32_t((uint32_t(even) & 0xffff) | uint32_t(odd) << 16); }

template <int BIAS> INLINE vus lead_pairs(const Quantised& a, int half) {
    const vus lead = (vus)splat_word(&a.lead), half_lead = (vus)splat_word(&a.half_lead);
    if (BIAS == 32) return half ? lead + lead - half_lead : half_lead;
    return BIAS == 16 ? lead : BIAS == 8 ? (vus)((vs)lead >> 1) : vus{};
}

#if defined(TARGET_AVX512)
INLINE vus unsigned_pairs(vu w, vu a) { return (vus)_mm512_maddubs_epi16((__m512i)w, (__m512i)a); }
INLINE vus signed_pairs(vu w, vu a) {
    const __m512i flipped = _mm512_mask_sub_epi8((__m512i)a, _mm512_movepi8_mask((__m512i)w), __m512i{}, (__m512i)a);
    return unsigned_pairs((vu)_mm512_abs_epi8((__m512i)w), (vu)flipped);
}
INLINE vi widen(vus pairs) { return (vi)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }
#elif defined(TARGET_AVX2)
INLINE vus unsigned_pairs(vu w, vu a) { return (vus)_mm256_maddubs_epi16((__m256i)w, (__m256i)a); }
INLINE vus signed_pairs(vu w, vu a) {
    return unsigned_pairs((vu)_mm256_abs_epi8((__m256i)w), (vu)_mm256_sign_epi8((__m256i)a, (__m256i)w));
}
INLINE vi widen(vus pairs) { return (vi)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
#elif defined(__aarch64__)
INLINE vus signed_pairs(vu w, vu a) {
    const int8x16_t x = (int8x16_t)w, y = (int8x16_t)a;
    return (vus)vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
}
INLINE vi widen(vus pairs) { return (vi)vpaddlq_s16((int16x8_t)pairs); }
#else
INLINE vus signed_pairs(vu w, vu a) {
    const auto low = [](vu bytes) { return (vus)((vs)((vus)bytes << 8) >> 8); };
    const auto high = [](vu bytes) { return (vus)((vs)bytes >> 8); };
    return low(w) * low(a) + high(w) * high(a);
}
INLINE vus unsigned_pairs(vu w, vu a) { return signed_pairs(w, a); }
INLINE vi widen(vus pairs) { return ((vi)((vu)pairs << 16) >> 16) + ((vi)pairs >> 16); }
#endif

#if defined(__aarch64__)
// NEON multiplies, widens and adds in one instruction if each byte has a 16-bit lane to itself. Pairing comes last.
template <int BIAS> struct Dot {
    struct Sum {
        int16x8_t low, high;
    };
    static INLINE Sum start(const Quantised& a, int half) {
        const int16x8_t lead = vzip1q_s16((int16x8_t)lead_pairs<BIAS>(a, half), vdupq_n_s16(0));
        return {lead, lead};
    }
    static INLINE Sum add(Sum sum, vu w, vu a) {
        const int8x16_t x = (int8x16_t)w, y = (int8x16_t)a;
        return {vmlal_s8(sum.low, vget_low_s8(x), vget_low_s8(y)), vmlal_high_s8(sum.high, x, y)};
    }
    static INLINE vi finish(Sum sum) { return widen((vus)vpaddq_s16(sum.low, sum.high)); }
};
#else
template <int BIAS> struct Dot {
    using Sum = vus;
    static INLINE Sum start(const Quantised& a, int half) { return lead_pairs<BIAS>(a, half); }
    static INLINE Sum add(Sum sum, vu w, vu a) { return sum + unsigned_pairs(w, a); }
    static INLINE vi finish(Sum sum) { return widen(sum); }
};
#endif

template <> struct Dot<SIGNED> {
    using Sum = vi;
    static INLINE Sum start(const Quantised&, int) { return Sum{}; }
    static INLINE Sum add(Sum sum, vu w, vu a) { return sum + widen(signed_pairs(w, a)); }
    static INLINE vi finish(Sum sum) { return sum; }
};

#endif
