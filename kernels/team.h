// Threads that work through a job's phases together.
//
// There is no leader and no barrier. Any thread may claim any task, and the one that finishes a
// phase's last task opens the next phase. So a thread that starts late, or never, holds up nobody.
#pragma once

#include <sched.h>

#include <atomic>

#include "buffer.h"

namespace assay {

constexpr Size kMostThreads = 128;
constexpr Size kMostPhases = (1 << 28) - 2; // of one job

// Memory that a thread will soon read.
struct Upcoming {
    const uint8_t *first, *end;
};

// A `Job` has:
//   Size next()      starts its next phase, and returns the number of tasks, or 0 at the end
//   void run(task)
//   Upcoming upcoming(share, shares)    which may be called at any time
template <class Job> class Team {
  public:
    explicit Team(Job &job) : job_(job) {}

    // Call it up to `kMostThreads` times, at once or in turn. It returns when the job is done.
    void work() {
        const Size me = joined_.fetch_add(1, std::memory_order_relaxed);
        if (me == 0) open_next();
        for (Opened seen = wait(Opened{}, {}); seen.tasks;) {
            const Size shares = most(seen.shares, 1);
            Size done = 0;
            // Its own share first, which is contiguous in memory. Then it helps with the others.
            for (Size n = 0; n < shares; n++)
                for (Size task = 0; claim(seen, (me + n) % shares, task); done++) job_.run(task);
            Upcoming upcoming = job_.upcoming(me % shares, shares);
            if (done && finished_.fetch_add(done, std::memory_order_acq_rel) + done == seen.tasks) {
                fetch(upcoming, kLinesToStart);
                open_next();
            }
            seen = wait(seen, upcoming);
        }
    }

  private:
    static constexpr Size kLinesToStart = 24, kSpins = 2000;

    struct Opened {
        uint64_t phase : 28, tasks : 28, shares : 8;
    };

    // The phase in the high half, and how many of the share's tasks are claimed in the low half.
    struct alignas(kLine) Cursor {
        std::atomic<uint64_t> word{0};
    };

    void open_next() {
        Size tasks = 0;
        while ((tasks = job_.next()) == 1) job_.run(0);
        Opened next = opened_.load(std::memory_order_relaxed);
        next.phase++, next.tasks = tasks, next.shares = joined_.load(std::memory_order_relaxed);
        finished_.store(0, std::memory_order_relaxed);
        opened_.store(next, std::memory_order_release);
    }

    bool claim(Opened opened, Size share, Size &task) {
        const Size tasks = opened.tasks, shares = opened.shares;
        const uint64_t start = uint64_t{opened.phase} << 32;
        std::atomic<uint64_t> &cursor = cursors_[share].word;
        uint64_t old = cursor.load(std::memory_order_relaxed), now = 0;
        do {
            now = old > start ? old : start; // a later phase's cursor counts as past the end
            task = share * tasks / shares + static_cast<Size>(now - start);
            if (task >= (share + 1) * tasks / shares) return false;
        } while (!cursor.compare_exchange_weak(old, now + 1, std::memory_order_relaxed));
        return true;
    }

    // A long wait means that another program has a teammate's core, so this core is given up too.
    Opened wait(Opened seen, Upcoming upcoming) {
        for (Size spins = 0;;) {
            const Opened now = opened_.load(std::memory_order_acquire);
            if (now.phase != seen.phase) return now;
            if (upcoming.first < upcoming.end)
                fetch(upcoming, 4);
            else if (spins++ < kSpins)
                pause();
            else
                sched_yield();
        }
    }

    static void fetch(Upcoming &upcoming, Size lines) {
        for (; lines > 0 && upcoming.first < upcoming.end; lines--, upcoming.first += kLine)
            __builtin_prefetch(upcoming.first, 0, 2);
    }

    static void pause() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }

    Job &job_;
    alignas(kLine) std::atomic<Size> joined_{0};
    alignas(kLine) std::atomic<Opened> opened_{Opened{}};
    alignas(kLine) std::atomic<Size> finished_{0};
    Cursor cursors_[kMostThreads];
};

} // namespace assay
