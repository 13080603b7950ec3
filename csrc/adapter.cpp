#include "adapter.h"

#include <cstring>

namespace gemlet {

void Adapter::add(std::shared_ptr<Matrix> matrix, bool half, int rank, float scale, const uint8_t* factors,
                  size_t bytes) {
    require(matrix && matrix->slices() == 1, "only a single matrix can be adapted");
    require(!find(*matrix), "matrix adapted twice");
    require(rank > 0 && rank <= MAX_WIDTH && rank % RANK_TILE == 0, "rank out of range");
    const Type type = half ? Type::F16 : Type::F32;
    const size_t rank_bytes = size_t(rank) * format_of(type).bytes;
    const size_t a_bytes = round_up(matrix->columns(), PAD) * rank_bytes;
    require(bytes == a_bytes + round_up(matrix->rows(), PAD) * rank_bytes, "factors do not fit their matrix");

    const std::shared_ptr<uint8_t> kept = stretches_.allocate(bytes);
    std::memcpy(kept.get(), factors, bytes);
    const Narrowing a{type, kept.get(), rank, matrix->columns(), scale, matrix->quantised()};
    entries_[matrix.get()] = {{a, {type, kept.get() + a_bytes, STRIP * rank_bytes, rank}}, kept, matrix};
}

}  // namespace gemlet
