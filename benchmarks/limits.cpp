// Prints the best of several runs: `limits THREADS MIB REPEATS` -> GB/s read, int8 GOP/s, the instructions used.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include <sys/mman.h>

#if defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define VECTOR_REGISTER "+w"
#else
#error "This needs AVX2 or NEON."
#endif

// The widest int8 multiply-and-add of this CPU. `PRODUCTS` is how many byte pairs one call multiplies. Without
// a dot-product instruction the sums stay in 16 bits, so a real kernel, which must widen them, is slower.
#if defined(__AVX512VNNI__)
using Vector = __m512i;
constexpr auto NAME = "avx512-vnni";
constexpr int PRODUCTS = 64;
static Vector dot(Vector sum, Vector a, Vector b) { return _mm512_dpbusd_epi32(sum, a, b); }
#elif defined(__AVX512BW__)
using Vector = __m512i;
constexpr auto NAME = "avx512";
constexpr int PRODUCTS = 64;
static Vector dot(Vector sum, Vector a, Vector b) { return _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, b)); }
#elif defined(__AVXVNNI__)
using Vector = __m256i;
constexpr auto NAME = "avx-vnni";
constexpr int PRODUCTS = 32;
static Vector dot(Vector sum, Vector a, Vector b) { return _mm256_dpbusd_avx_epi32(sum, a, b); }
#elif defined(__AVX2__)
using Vector = __m256i;
constexpr auto NAME = "avx2";
constexpr int PRODUCTS = 32;
static Vector dot(Vector sum, Vector a, Vector b) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)); }
#elif defined(__ARM_FEATURE_DOTPROD)
using Vector = int32x4_t;
constexpr auto NAME = "neon-dotprod";
constexpr int PRODUCTS = 16;
static Vector dot(Vector sum, Vector a, Vector b) {
    return vdotq_s32(sum, vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
}
#else
using Vector = int16x8_t;
constexpr auto NAME = "neon";
constexpr int PRODUCTS = 8;
static Vector dot(Vector sum, Vector a, Vector b) {
    return vmlal_high_s8(sum, vreinterpretq_s8_s16(a), vreinterpretq_s8_s16(b));
}
#endif

constexpr int SUMS = 12;  // enough independent chains to cover any of these instructions' latency
constexpr long ROUNDS = 20'000'000;

static void multiply() {
    Vector sums[SUMS] = {}, a = {1}, b = {1};
    for (long round = 0; round < ROUNDS; ++round) {
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; ++i) {
            asm volatile("" : VECTOR_REGISTER(a), VECTOR_REGISTER(b));  // or one product would serve them all
            sums[i] = dot(sums[i], a, b);
            asm volatile("" : VECTOR_REGISTER(sums[i]));
        }
    }
}

// One core may need several streams at once to keep enough reads in flight.
template <int STREAMS> static void scan(const Vector* data, size_t count) {
    Vector sum = {};
    for (size_t at = 0; at < count / STREAMS; ++at) {
        for (int stream = 0; stream < STREAMS; ++stream) sum ^= data[count / STREAMS * stream + at];
    }
    asm volatile("" : VECTOR_REGISTER(sum));
}

template <class Work> static double best_seconds(int threads, int repeats, Work work) {
    double best = 1e30;
    for (int repeat = 0; repeat < repeats; ++repeat) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> team;
        for (int thread = 0; thread < threads; ++thread) team.emplace_back(work, thread);
        for (std::thread& member : team) member.join();
        best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
}

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    const int threads = std::atoi(argv[1]), repeats = std::atoi(argv[3]);
    const size_t bytes = size_t(std::atoi(argv[2])) << 20, share = bytes / sizeof(Vector) / threads;
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return std::perror("mmap"), 1;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);  // as for the weights
#endif
    std::memset(memory, 1, bytes);
    const Vector* data = static_cast<Vector*>(memory);

    double reading = 1e30;
    for (auto pass : {scan<1>, scan<2>, scan<4>, scan<8>}) {
        reading = std::min(reading, best_seconds(threads, repeats, [&](int i) { pass(data + i * share, share); }));
    }
    const double multiplying = best_seconds(threads, repeats, [](int) { multiply(); });
    const double operations = 2.0 * PRODUCTS * SUMS * ROUNDS * threads;
    std::printf("%f %f %s\n", bytes / reading / 1e9, operations / multiplying / 1e9, NAME);
}
