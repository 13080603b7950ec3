// A thread pool without barriers: whoever is running claims the next task, and the caller works too. A worker that
// has lost its core thus delays only a task it has begun, so more threads than free cores do little harm.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "buffer.h"

namespace gemlet {

class Pool {
  public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return threads_; }

    // For the weights that are loaded with this pool, which serves one model.
    Stretches& stretches() { return stretches_; }

    // Calls `task(index, thread)` for each index below `count`, starting them in order. Rethrows a task's exception.
    template <class Task> void run(size_t count, Task task) {
        if (count == 1 || threads_ == 1) {
            for (size_t index = 0; index < count; ++index) task(index, 0);
        } else if (count) {
            dispatch(count, [](void* task, size_t index, int thread) { (*static_cast<Task*>(task))(index, thread); },
                     &task);
        }
    }

  private:
    using Call = void (*)(void* task, size_t index, int thread);

    // Apart from the pool so that a forked child, which has none of the threads, can abandon them.
    struct Crew {
        std::vector<std::thread> workers;
        std::mutex mutex;
        std::condition_variable wake;
    };

    void start();
    void stop();
    void dispatch(size_t count, Call call, void* task);
    bool claim_and_run(int thread);
    void work(int thread);

    const int threads_;
    Stretches stretches_{256 << 20};
    unsigned forks_seen_ = 0;
    std::unique_ptr<Crew> crew_;
    std::exception_ptr failure_;
    std::atomic<bool> stopping_{false};
    std::atomic<int> sleepers_{0};

    // A job's fields are read only after a claim on it, and it cannot end while a claim is open.
    alignas(64) std::atomic<size_t> unclaimed_{0};
    size_t count_ = 0;
    Call call_ = nullptr;
    void* task_ = nullptr;
    alignas(64) std::atomic<size_t> finished_{0};
};

}  // namespace gemlet
