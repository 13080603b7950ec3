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

#if defined(TARGET_AVX512) || defined(TARGET_NEON_DOT)

INLINE int32_t pack_lead(int even, int odd) { return even + odd; }

template <int BIAS> struct Dot {
    using Sum = vi;
    static INLINE Sum start(const Quantised& a, int half) {
        if (BIAS == 0) return Sum{};
        if (BIAS == 32) return half ? (a.lead + Sum{}) * 2 - a.half_lead : a.half_lead + Sum{};
#if defined(TARGET_NEON_DOT)
        if (BIAS == SIGNED) return Sum{};
#endif
        const Sum lead = a.lead + Sum{};
        return BIAS == 8 ? lead >> 1 : BIAS == 16 ? lead : lead * 8;
    }
    static INLINE Sum add(Sum sum, vu w, vu a) {
#if defined(TARGET_NEON_DOT)
        return (Sum)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)a);
#else
        return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)(BIAS == SIGNED ? w ^ 0x80808080 : w), (__m512i)a);
#endif
    }
    static INLINE vi finish(Sum sum) { return sum; }
};

#else

// Without a four-byte instruction, products are added in pairs into 16-bit lanes. Such a lane may wrap on the way,
// but ends in range (16 products of 16 * 127, or 8 of 32 * 127), so a whole group needs just one widening.
INLINE int32_t pack_lead(int even, int odd) { return int32_t((uint32_t(even) & 0xffff) | uint32_t(odd) << 16); }

#if defined(TARGET_AVX2)
INLINE vus unsigned_pairs(vu w, vu a) { return (vus)_mm256_maddubs_epi16((__m256i)w, (__m256i)a); }
INLINE vus signed_pairs(vu w, vu a) {
    return unsigned_pairs((vu)_mm256_abs_epi8((__m256i)w), (vu)_mm256_sign_epi8((__m256i)a, (__m256i)w));
}
INLINE vi widen(vus pairs) { return (vi)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
#else
INLINE vus signed_pairs(vu w, vu a) {
    const auto low = [](vu bytes) { return (vus)((vs)((vus)bytes << 8) >> 8); };
    const auto high = [](vu bytes) { return (vus)((vs)bytes >> 8); };
    return low(w) * low(a) + high(w) * high(a);
}
INLINE vus unsigned_pairs(vu w, vu a) { return signed_pairs(w, a); }
INLINE vi widen(vus pairs) { return ((vi)((vu)pairs << 16) >> 16) + ((vi)pairs >> 16); }
#endif

template <int BIAS> struct Dot {
    using Sum = vus;
    static INLINE Sum start(const Quantised& a, int half) {
        const Sum lead = (Sum)splat_word(&a.lead), half_lead = (Sum)splat_word(&a.half_lead);
        if (BIAS == 32) return half ? lead + lead - half_lead : half_lead;
        return BIAS == 16 ? lead : BIAS == 8 ? (Sum)((vs)lead >> 1) : Sum{};
    }
    static INLINE Sum add(Sum sum, vu w, vu a) { return sum + unsigned_pairs(w, a); }
    static INLINE vi finish(Sum sum) { return widen(sum); }
};

template <> struct Dot<SIGNED> {
    using Sum = vi;
    static INLINE Sum start(const Quantised&, int) { return Sum{}; }
    static INLINE Sum add(Sum sum, vu w, vu a) { return sum + widen(signed_pairs(w, a)); }
    static INLINE vi finish(Sum sum) { return sum; }
};

#endif
