#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

namespace gemlet {
namespace {

// Longer than Python takes between two decode steps, and too short to notice on an idle machine.
constexpr auto SPIN_TIME = std::chrono::milliseconds(2);

std::atomic<unsigned> forks{0};
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// Spins briefly, then offers the core to whoever is waiting for it. True when it did the latter.
bool relax(unsigned& spins) {
    if (++spins % 256 == 0) {
        std::this_thread::yield();
        return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    return false;
}

// Threads beyond this many could only take turns, and one that lost its turn within a task would hold up the rest.
int most_at_once(int wanted) {
#if defined(__linux__)
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return std::min(wanted, CPU_COUNT(&allowed));
#endif
    const int all = int(std::thread::hardware_concurrency());
    return all ? std::min(wanted, all) : wanted;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) { start(); }

Pool::~Pool() { stop(); }

void Pool::start() {
    forks_seen_ = forks;
    stopping_ = false;
    sleepers_ = 0;
    crew_ = std::make_unique<Crew>();
    const int count = most_at_once(threads_);
    try {
        for (int thread = 1; thread < count; ++thread) crew_->workers.emplace_back(&Pool::work, this, thread);
    } catch (const std::system_error&) {
        // The system allows no more threads. Those that started claim all the tasks.
    }
}

void Pool::stop() {
    if (forks_seen_ != forks) {
        static_cast<void>(crew_.release());
        return;
    }
    {
        std::lock_guard lock(crew_->mutex);
        stopping_ = true;
    }
    crew_->wake.notify_all();
    for (std::thread& worker : crew_->workers) worker.join();
}

void Pool::dispatch(size_t count, Call call, void* task) {
    if (forks_seen_ != forks) {
        stop();
        start();
    }
    count_ = count;
    call_ = call;
    task_ = task;
    finished_.store(0, std::memory_order_relaxed);
    unclaimed_ = count;
    if (sleepers_) {
        std::lock_guard lock(crew_->mutex);
        crew_->wake.notify_all();
    }
    while (claim_and_run(0)) {}
    for (unsigned spins = 0; finished_.load(std::memory_order_acquire) < count;) relax(spins);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

bool Pool::claim_and_run(int thread) {
    size_t left = unclaimed_.load(std::memory_order_relaxed);
    do {
        if (!left) return false;
    } while (!unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
    try {
        call_(task_, count_ - left, thread);
    } catch (...) {
        std::lock_guard lock(crew_->mutex);
        failure_ = std::current_exception();
    }
    finished_.fetch_add(1, std::memory_order_release);
    return true;
}

void Pool::work(int thread) {
    using Clock = std::chrono::steady_clock;
    while (!stopping_) {
        while (claim_and_run(thread)) {}
        const auto deadline = Clock::now() + SPIN_TIME;
        for (unsigned spins = 0; !unclaimed_.load(std::memory_order_relaxed) && !stopping_;) {
            if (!relax(spins) || Clock::now() < deadline) continue;
            std::unique_lock lock(crew_->mutex);
            ++sleepers_;
            if (!unclaimed_ && !stopping_) crew_->wake.wait(lock);
            --sleepers_;
            break;
        }
    }
}

}  // namespace gemlet
