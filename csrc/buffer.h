// Zeroed memory straight from the system: untouched pages cost nothing, and freeing really returns them.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>
#include <utility>

// AddressSanitizer cannot see the ends of mapped memory, or of pieces cut from it. Under it, a buffer is a heap
// block, and whatever lies past the part in use is forbidden.
#if defined(GEMLET_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <cstring>
#endif

namespace gemlet {

#if defined(GEMLET_ADDRESS_SANITIZER)
constexpr size_t GUARD = 64;  // bytes to leave between pieces of one buffer

inline void* acquire(size_t size) {
    void* memory;
    return posix_memalign(&memory, 64, size) ? nullptr : std::memset(memory, 0, size);
}
inline void release(void* memory, size_t) { std::free(memory); }
inline void allow(const void* from, size_t size) { __asan_unpoison_memory_region(from, size); }
inline void forbid(const void* from, size_t size) { __asan_poison_memory_region(from, size); }
#else
constexpr size_t GUARD = 0;

inline void* acquire(size_t size) {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? nullptr : memory;
}
inline void release(void* memory, size_t size) { munmap(memory, size); }
inline void allow(const void*, size_t) {}
inline void forbid(const void*, size_t) {}
#endif

class Buffer {
  public:
    Buffer() = default;
    explicit Buffer(size_t size) : size_(size) {
        if (!size) return;
        data_ = static_cast<uint8_t*>(acquire(size));
        if (!data_) throw std::bad_alloc();
    }
    Buffer(Buffer&& other) noexcept { *this = std::move(other); }
    Buffer& operator=(Buffer&& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(size_, other.size_);
        return *this;
    }
    ~Buffer() {
        if (data_) release(data_, size_);
    }

    uint8_t* data() const { return data_; }
    size_t size() const { return size_; }

    // For memory that will all be used: fewer faults to fill it and fewer TLB misses to read it.
    void prefer_huge_pages() {
#ifdef MADV_HUGEPAGE
        madvise(data_, size_, MADV_HUGEPAGE);
#endif
    }

    // As scratch space: room for at least `count` values, of any contents.
    template <class T = uint8_t> T* reserve(size_t count) {
        if (count * sizeof(T) > size_) {
            *this = Buffer(count * sizeof(T) * 5 / 4);
            prefer_huge_pages();
        }
        forbid(data_, size_);
        allow(data_, count * sizeof(T));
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

// Memory for weights, cut from stretches of huge pages. Most matrices are smaller than one such page, and reading them
// through small pages is a sixth slower in a virtual machine. A stretch is freed with its last piece, so each model
// has its own: otherwise one that lives on would keep another's weights in memory. Not thread-safe.
class Stretches {
  public:
    explicit Stretches(size_t bytes) : bytes_(bytes) {}

    std::shared_ptr<uint8_t> allocate(size_t size) {
        if (GUARD) return allocate_briefly(size);
        constexpr size_t HUGE_PAGE = 2 << 20;
        std::shared_ptr<Buffer> stretch = latest_.lock();
        if (!stretch || used_ + size > stretch->size()) {
            latest_ = stretch = std::make_shared<Buffer>((size > bytes_ ? size : bytes_) + HUGE_PAGE);
            stretch->prefer_huge_pages();
            used_ = -reinterpret_cast<uintptr_t>(stretch->data()) % HUGE_PAGE;
        }
        return {stretch, stretch->data() + std::exchange(used_, used_ + (size + 63) / 64 * 64)};
    }

  private:
    size_t bytes_;
    std::weak_ptr<Buffer> latest_;
    size_t used_ = 0;
};

}  // namespace gemlet
