#include "targets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace gemlet {

// The build defines HAS_<NAME> for each of these that it includes.
namespace portable { extern const Kernels KERNELS; }
namespace avx2 { extern const Kernels KERNELS; }
namespace avx_vnni { extern const Kernels KERNELS; }
namespace avx512 { extern const Kernels KERNELS; }
namespace avx512_vnni { extern const Kernels KERNELS; }
namespace neon_dot { extern const Kernels KERNELS; }
namespace neon_i8mm { void multiply(const Strips& matrix, int first, int last, Rows in, Rows out); }

namespace {

#if defined(__x86_64__)

// These also ask whether the system saves the wide registers. Every CPU with AVX2 and FMA has F16C.
[[maybe_unused]] bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

[[maybe_unused]] bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}

// Clang knew the instruction for years before __builtin_cpu_supports knew its name.
[[maybe_unused]] bool has_avx_vnni() {
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

#elif defined(HAS_NEON_DOT)

bool has_neon_dot() {
#if defined(__APPLE__)
    return true;  // every Mac with an Arm CPU
#elif defined(__linux__)
    return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP, which older headers lack
#else
    return false;
#endif
}

[[maybe_unused]] bool has_neon_i8mm() {
#if defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
    return has_neon_dot() && (getauxval(AT_HWCAP2) >> 13 & 1);  // HWCAP2_I8MM
#else
    return false;
#endif
}

#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
    std::vector<const Kernels*> found;
#if defined(HAS_AVX512_VNNI)
    if (has_avx512() && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni::KERNELS);
#endif
#if defined(HAS_AVX512)
    if (has_avx512()) found.push_back(&avx512::KERNELS);
#endif
#if defined(HAS_AVX_VNNI)
    if (has_avx_vnni()) found.push_back(&avx_vnni::KERNELS);
#endif
#if defined(HAS_AVX2)
    if (has_avx2()) found.push_back(&avx2::KERNELS);
#endif
#if defined(HAS_NEON_I8MM)
    static const Kernels with_i8mm = [] {
        Kernels kernels = neon_dot::KERNELS;
        kernels.name = "neon_i8mm";
        kernels.multiply = neon_i8mm::multiply;
        return kernels;
    }();
    if (has_neon_i8mm()) found.push_back(&with_i8mm);
#endif
#if defined(HAS_NEON_DOT)
    if (has_neon_dot()) found.push_back(&neon_dot::KERNELS);
#endif
    found.push_back(&portable::KERNELS);
    return found;
}

}  // namespace gemlet
