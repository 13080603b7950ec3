// Choosing the best of many scored rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace gemlet {

// A score and a row as one integer that orders by score. No two rows tie, so "the best n" is one definite set.
using Ranked = uint64_t;

inline Ranked ranked(float score, uint32_t row) {
    uint32_t bits;
    std::memcpy(&bits, &score, sizeof bits);
    return uint64_t(bits ^ (bits >> 31 ? ~0u : 1u << 31)) << 32 | row;
}

inline uint32_t row_of(Ranked entry) { return uint32_t(entry); }

inline float score_of(Ranked entry) {
    const uint32_t bits = uint32_t(entry >> 32) ^ (entry >> 63 ? 1u << 31 : ~0u);
    float score;
    std::memcpy(&score, &bits, sizeof score);
    return score;
}

// Moves the `keep` greatest of `count` entries to the front, the least of them last. 0 < keep <= count.
// Like std::nth_element, whose branches would be mispredicted every other time.
inline void bring_best_forward(Ranked* entries, size_t count, size_t keep) {
    Ranked *low = entries, *high = entries + count, *const last = entries + keep - 1;
    for (int round = 0; round < 32 && high - low > 16; ++round) {
        Ranked* samples[3] = {low + (high - low) / 4, low + (high - low) / 2, high - (high - low) / 4};
        std::sort(samples, samples + 3, [](Ranked* a, Ranked* b) { return *a > *b; });
        std::swap(*samples[1], high[-1]);
        const Ranked pivot = high[-1];
        Ranked* split = low;
        for (Ranked* at = low; at < high - 1; ++at) {
            const Ranked entry = *at;
            *at = *split;
            *split = entry;
            split += entry > pivot;
        }
        std::swap(*split, high[-1]);
        if (split == last) return;
        split < last ? low = split + 1 : high = split;
    }
    std::nth_element(low, last, high, [](Ranked a, Ranked b) { return a > b; });
}

}  // namespace gemlet
