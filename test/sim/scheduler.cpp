// A fiber for each CUDA thread. Blocks run one at a time. Within a block each warp runs alone up to the next block
// barrier, and within a warp each lane runs alone up to the next warp-wide instruction. So threads drift as far apart
// as the barriers let them, and one that is missing shows in the results.
//
// This file is built without sanitizers: it is the inner loop, and it writes over their guard zones.
#include "test/sim/scheduler.hpp"

#include <fmt/core.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "temper/core/numeric.hpp"
#include "test/sim/ptx.hpp"
#include "test/sim/settings.hpp"
#include "test/sim/sim.hpp"

// Every __shared__ array lies between these two (shared_memory.ld).
extern "C" std::byte sim_shared_start[], sim_shared_end[];

namespace temper::sim {

Running running;

namespace {

namespace context = boost::context;

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 128 * kKiB;

enum class State : uint8_t { ready, at_warp_barrier, at_block_barrier, finished };

struct Thread {
  context::fiber fiber;
  context::stack_context stack;
  uint3 index{};
  State state = State::finished;
  Site site;
  unsigned mask = 0;
  uint64_t posted = 0;
  bool skip_barrier = false;
};

bool same_site(Site a, Site b) { return a.line == b.line && (a.file == b.file || std::strcmp(a.file, b.file) == 0); }

std::string whereabouts(const Thread& thread) {
  const std::string who = fmt::format("thread ({}, {}, {})", thread.index.x, thread.index.y, thread.index.z);
  if (thread.state == State::finished) return who + " has returned";
  return fmt::format("{} waits at {}:{}", who, thread.site.file, thread.site.line);
}

uint3 index_in(dim3 size, int64_t flat) {
  return {static_cast<unsigned>(flat % size.x), static_cast<unsigned>(flat / size.x % size.y),
          static_cast<unsigned>(flat / size.x / size.y)};
}

void fill_static_shared_memory() {
  // Volatile, or this would become a call of memset, which AddressSanitizer checks.
  using Chunk = volatile int64_t __attribute__((vector_size(16)));
  for (std::byte* at = sim_shared_start; at < sim_shared_end; at += 16) *reinterpret_cast<Chunk*>(at) = Chunk{-1, -1};
}

class Scheduler {
 public:
  void set_order(Order order) { order_ = order; }
  void* dynamic_shared() { return dynamic_shared_.data() + kSharedGuard; }

  bool is_shared_range(const std::byte* start, size_t bytes) const {
    const std::byte* dynamic = dynamic_shared_.data() + kSharedGuard;
    return (start >= dynamic && start + bytes <= dynamic + grid_->config.dynamicSmemBytes) ||
           (start >= sim_shared_start && start + bytes <= sim_shared_end);
  }

  void run(const Grid& grid) {
    grid_ = &grid;
    const dim3 blocks = running.grid_size = grid.config.gridDim;
    const dim3 threads = running.block_size = grid.config.blockDim;
    running.kernel = grid.kernel;
    thread_count_ = static_cast<int>(threads.x * threads.y * threads.z);
    for (int t = 0; t < thread_count_; ++t) {
      if (!threads_[t].fiber) start_fiber(threads_[t]);
      threads_[t].index = index_in(threads, t);
    }
    __asan_poison_memory_region(dynamic_shared_.data(), dynamic_shared_.size());
    __asan_unpoison_memory_region(dynamic_shared(), grid.config.dynamicSmemBytes);

    for (const int block : arranged(int64_t{blocks.x} * blocks.y * blocks.z, draw_order())) {
      running.block = index_in(blocks, block);
      run_block();
    }
    running.kernel = nullptr;
  }

  void wait_for_block(Site site) {
    if (std::exchange(current_->skip_barrier, false)) return;
    current_->site = site;
    suspend(State::at_block_barrier);
  }

  const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, Site site) {
    if ((mask >> running.lane & 1U) == 0) {
      fail(fmt::format("{}:{}: lane {} is not in its own mask {:#x}", site.file, site.line, running.lane, mask));
    }
    current_->site = site;
    current_->mask = mask;
    current_->posted = value;
    suspend(State::at_warp_barrier);
    return exchanged_.data();
  }

 private:
  static constexpr size_t kSharedGuard = 16 * kKiB + 16;  // leaves the memory aligned to 16 bytes and no more

  Order draw_order() { return order_ == Order::mixed ? static_cast<Order>(random_() % 3) : order_; }

  std::vector<int> arranged(int64_t count, Order order) {
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order == Order::reverse) std::reverse(indices.begin(), indices.end());
    if (order == Order::shuffled) std::shuffle(indices.begin(), indices.end(), random_);
    return indices;
  }

  void run_block() {
    fill_static_shared_memory();
    std::memset(dynamic_shared(), 0xff, grid_->config.dynamicSmemBytes);
    const std::span block(threads_.data(), thread_count_);
    for (Thread& thread : block) thread.skip_barrier = grid_->skip_first_barrier;
    const Order order = draw_order();
    const std::vector<int> lanes = arranged(kLanes, order);
    do {
      for (Thread& thread : block) thread.state = State::ready;
      for (const int warp : arranged(ceil_div(thread_count_, kLanes), order)) {
        const int first = warp * kLanes;
        run_warp(block.subspan(first, std::min(kLanes, thread_count_ - first)), lanes);
      }
      for (const Thread& thread : block) {
        if (thread.state == block[0].state &&
            (thread.state == State::finished || same_site(thread.site, block[0].site))) {
          continue;
        }
        fail(fmt::format("divergent barrier: {}, but {}", whereabouts(block[0]), whereabouts(thread)));
      }
    } while (block[0].state != State::finished);
  }

  void run_warp(std::span<Thread> warp, std::span<const int> lanes) {
    do {
      for (const int lane : lanes) {
        if (lane >= std::ssize(warp) || warp[lane].state != State::ready) continue;
        running.lane = lane;
        resume(warp[lane]);
      }
    } while (release_one_warp_barrier(warp));
  }

  // The first lane that `waiter` still waits for, if any.
  static const Thread* straggler(std::span<const Thread> warp, const Thread& waiter) {
    for (size_t lane = 0; lane < warp.size(); ++lane) {
      const Thread& other = warp[lane];
      if ((waiter.mask >> lane & 1U) == 0 || other.state == State::finished) continue;
      if (other.state != State::at_warp_barrier || other.mask != waiter.mask || !same_site(other.site, waiter.site)) {
        return &other;
      }
    }
    return nullptr;
  }

  // False if no lane waits at one.
  bool release_one_warp_barrier(std::span<Thread> warp) {
    const Thread* stuck = nullptr;
    for (const Thread& waiter : warp) {
      if (waiter.state != State::at_warp_barrier) continue;
      if (straggler(warp, waiter) != nullptr) {
        stuck = &waiter;
        continue;
      }
      exchanged_.fill(~uint64_t{0});
      for (size_t lane = 0; lane < warp.size(); ++lane) {
        if ((waiter.mask >> lane & 1U) == 0 || warp[lane].state == State::finished) continue;
        exchanged_[lane] = warp[lane].posted;
        warp[lane].state = State::ready;
      }
      return true;
    }
    if (stuck == nullptr) return false;
    fail(fmt::format("divergent warp: {}, but {}", whereabouts(*stuck), whereabouts(*straggler(warp, *stuck))));
  }

  // A fiber serves the same thread of every block, and never ends.
  void start_fiber(Thread& thread) {
    context::protected_fixedsize_stack allocator(kStackBytes);
    thread.stack = allocator.allocate();
    // Stacks that all began at a page's edge would fight over the same cache lines.
    const size_t stagger = (&thread - threads_.data()) % 16 * 256;
    const context::preallocated place(static_cast<std::byte*>(thread.stack.sp) - stagger, thread.stack.size - stagger,
                                      thread.stack);
    thread.fiber = context::fiber(std::allocator_arg, place, allocator, [this](context::fiber&& host) {
      arrive(std::move(host));
      while (true) {
        grid_->call(grid_->kernel, grid_->arguments);
        expect_no_copies_in_flight();
        suspend(State::finished);
      }
      return context::fiber();
    });
  }

  // AddressSanitizer is told of each change of stack.
  void resume(Thread& thread) {
    current_ = &thread;
    running.thread = thread.index;
    void* frames = nullptr;
    __sanitizer_start_switch_fiber(&frames, static_cast<std::byte*>(thread.stack.sp) - thread.stack.size,
                                   thread.stack.size);
    thread.fiber = std::move(thread.fiber).resume();
    __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
  }

  void suspend(State state) {
    current_->state = state;
    void* frames = nullptr;
    __sanitizer_start_switch_fiber(&frames, host_stack_, host_stack_bytes_);
    arrive(std::move(host_).resume(), frames);
  }

  void arrive(context::fiber&& host, void* frames = nullptr) {
    host_ = std::move(host);
    __sanitizer_finish_switch_fiber(frames, &host_stack_, &host_stack_bytes_);
  }

  Order order_ = order_setting();
  std::minstd_rand random_;  // NOLINT(cert-msc51-cpp): a failure must repeat
  const Grid* grid_ = nullptr;
  std::array<Thread, kMaxBlockThreads> threads_;
  int thread_count_ = 0;
  Thread* current_ = nullptr;
  context::fiber host_;
  const void* host_stack_ = nullptr;
  size_t host_stack_bytes_ = 0;
  std::array<uint64_t, kLanes> exchanged_{};
  alignas(32) std::array<std::byte, kMaxSharedBytes + 2 * kSharedGuard> dynamic_shared_{};
};

Scheduler& scheduler() {
  static auto* const instance = new Scheduler;  // never destroyed, like its fibers
  return *instance;
}

}  // namespace

void run_grid(const Grid& grid) { scheduler().run(grid); }
void set_order(Order order) { scheduler().set_order(order); }
void wait_for_block(Site site) { scheduler().wait_for_block(site); }
void* dynamic_shared_memory() { return scheduler().dynamic_shared(); }

bool is_shared_range(const void* start, size_t bytes) {
  return scheduler().is_shared_range(static_cast<const std::byte*>(start), bytes);
}

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, Site site) {
  return scheduler().exchange_in_warp(mask, value, site);
}

}  // namespace temper::sim
