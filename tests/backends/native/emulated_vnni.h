// Included before every source file by .ci/vnni: the CPU seems to have VNNI, and its instructions become loops.
#pragma once

#if defined(TARGET_VNNI)

#include <immintrin.h>

// Each 32-bit lane gains the products of four unsigned bytes with four signed ones, without saturation.
template <class Vector> static __attribute__((noinline)) Vector emulated_dpbusd(Vector sum, Vector u, Vector s) {
    unsigned lanes[sizeof sum / 4];
    unsigned char left[sizeof u];
    signed char right[sizeof s];
    __builtin_memcpy(lanes, &sum, sizeof sum);
    __builtin_memcpy(left, &u, sizeof u);
    __builtin_memcpy(right, &s, sizeof s);
    for (unsigned i = 0; i < sizeof sum; ++i) {
        int product = left[i] * right[i];
        asm("" : "+r"(product));  // or the compiler might turn the loop back into the instruction
        lanes[i / 4] += product;
    }
    __builtin_memcpy(&sum, lanes, sizeof sum);
    return sum;
}

// Likewise, the products of two pairs of signed 16-bit integers.
template <class Vector> static __attribute__((noinline)) Vector emulated_dpwssd(Vector sum, Vector a, Vector b) {
    unsigned lanes[sizeof sum / 4];
    short left[sizeof a / 2], right[sizeof b / 2];
    __builtin_memcpy(lanes, &sum, sizeof sum);
    __builtin_memcpy(left, &a, sizeof a);
    __builtin_memcpy(right, &b, sizeof b);
    for (unsigned i = 0; i < sizeof sum / 2; ++i) {
        int product = left[i] * right[i];
        asm("" : "+r"(product));
        lanes[i / 2] += product;
    }
    __builtin_memcpy(&sum, lanes, sizeof sum);
    return sum;
}

#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 emulated_dpwssd
#define _mm512_dpwssd_epi32 emulated_dpwssd

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
#define _mm512_dpbusd_epi32 emulated_dpbusd

#else

#include <cpuid.h>

#define __builtin_cpu_supports(name) (!__builtin_strcmp(name, "avx512vnni") || __builtin_cpu_supports(name))
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (__get_cpuid_count(leaf, subleaf, a, b, c, d), *(a) |= 1 << 4)

#endif
