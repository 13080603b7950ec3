// Zeroed memory straight from the system: untouched pages cost nothing, and freeing really returns them.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>
#include <utility>

namespace gemlet {

class Buffer {
  public:
    Buffer() = default;
    explicit Buffer(size_t size) : size_(size) {
        if (!size) return;
        void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) throw std::bad_alloc();
        data_ = static_cast<uint8_t*>(memory);
    }
    Buffer(Buffer&& other) noexcept { *this = std::move(other); }
    Buffer& operator=(Buffer&& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~Buffer() {
        if (data_) munmap(data_, size_);
    }

    uint8_t* data() const { return data_; }
    size_t size() const { return size_; }

    // For memory that will all be used: fewer faults to fill it and fewer TLB misses to read it.
    void prefer_huge_pages() {
#ifdef MADV_HUGEPAGE
        madvise(data_, size_, MADV_HUGEPAGE);
#endif
    }

    // As scratch space: at least `size` bytes, of any contents.
    template <class T = uint8_t> T* reserve(size_t count) {
        if (count * sizeof(T) > size_) {
            *this = Buffer(count * sizeof(T) * 5 / 4);
            prefer_huge_pages();
        }
        return reinterpret_cast<T*>(data_);
    }

  private:
    uint8_t* data_ = nullptr;
    size_t size_ = 0;
};

inline std::shared_ptr<uint8_t> allocate_briefly(size_t size) {
    const auto buffer = std::make_shared<Buffer>(size);
    return {buffer, buffer->data()};
}

// Memory for weights, cut from shared stretches of huge pages. Most matrices are smaller than one such page, and
// reading them through small pages is a sixth slower in a virtual machine. A stretch is freed with its last piece.
inline std::shared_ptr<uint8_t> allocate_lasting(size_t size) {
    constexpr size_t HUGE_PAGE = 2 << 20, STRETCH = 256 << 20;
    thread_local std::weak_ptr<Buffer> latest;
    thread_local size_t used = 0;
    std::shared_ptr<Buffer> stretch = latest.lock();
    if (!stretch || used + size > stretch->size()) {
        latest = stretch = std::make_shared<Buffer>((size > STRETCH ? size : STRETCH) + HUGE_PAGE);
        stretch->prefer_huge_pages();
        used = -reinterpret_cast<uintptr_t>(stretch->data()) % HUGE_PAGE;
    }
    return {stretch, stretch->data() + std::exchange(used, used + (size + 63) / 64 * 64)};
}

}  // namespace gemlet
