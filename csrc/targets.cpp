#include "targets.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define DECLARE(target) \
    namespace target {  \
    extern const Kernels KERNELS; \
    }

namespace gemlet {

DECLARE(portable)
DECLARE(avx2)
DECLARE(avx512)
DECLARE(neon_dot)

std::vector<const Kernels*> supported_kernels() {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
            found.push_back(&avx512::KERNELS);
        }
        found.push_back(&avx2::KERNELS);
    }
#elif defined(__aarch64__) && defined(__APPLE__)
    found.push_back(&neon_dot::KERNELS);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_dot::KERNELS);
#endif
    found.push_back(&portable::KERNELS);
    return found;
}

}  // namespace gemlet
