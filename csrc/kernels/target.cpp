// Compiled once for each instruction set. Everything but the table has internal linkage and the standard library's
// templates are not used, so that the linker cannot hand one CPU's code to another.
#include "../kernels.h"

#if defined(TARGET_AVX2) || defined(TARGET_AVX512)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace gemlet::TARGET {
namespace {

// Each needs those before it.
#include "simd.h"
#include "dot.h"
#include "blocks.h"
#include "int16.h"
#include "matmul.h"
#include "low_rank.h"
#include "rows.h"
#include "softmax.h"
#include "int16_attention.h"
#include "attention.h"
#include "sketch.h"

}  // namespace

extern const Kernels KERNELS;
const Kernels KERNELS = {
    NAME_OF(TARGET), multiply, narrow, widen, decode, row, store_kv,
    round_queries, attend_page, merge, scan, refine, round_to_int16,
};

}  // namespace gemlet::TARGET
