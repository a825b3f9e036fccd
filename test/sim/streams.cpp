#include "test/sim/streams.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <map>
#include <vector>

#include "temper/core/text.hpp"
#include "test/sim/memory.hpp"
#include "test/sim/sim.hpp"

// CUDA's headers leave this type open.
struct CUstream_st {  // NOLINT(readability-identifier-naming)
  struct Item {
    int64_t ticket;
    temper::sim::Mark awaited;
    std::function<void()> work;
  };

  std::deque<Item> items;
  int64_t last_ticket = 0;
  double seconds = 0;  // when all that is queued will be done
  std::atomic<int64_t> finished_ticket = 0;
  std::map<cudaStream_t, int64_t> awaited_by;  // the highest ticket, for each stream that has waited for this one
  int64_t awaited_by_host = 0;
  bool destroyed = false;
};

namespace temper::sim {
namespace {

// A real queue fills up too. This keeps a run that never waits from holding every tensor it ever had.
constexpr size_t kQueueLength = 8192;

struct Streams {
  std::deque<CUstream_st> all{1};  // the first is the default stream, which orders nothing against the others
  int64_t tickets = 0;
  bool working = false;
  Mark latest_launch;
  Counts counts;
};

Streams& streams() {
  static auto* const instance = new Streams;  // outlives every static that holds a stream
  return *instance;
}

CUstream_st& stream_of(cudaStream_t handle) {
  if (streams().working) fail("queued work called the CUDA runtime");
  if (handle == nullptr) return streams().all.front();
  if (handle->destroyed) fail("use of a stream that was destroyed");
  return *handle;
}

bool reached(Mark mark) {
  return mark.stream == nullptr || mark.stream->items.empty() || mark.stream->items.front().ticket > mark.ticket;
}

void advance(Mark mark) {  // NOLINT(misc-no-recursion): as deep as streams wait for each other
  while (!reached(mark)) {
    advance(mark.stream->items.front().awaited);
    const std::function<void()> work = std::move(mark.stream->items.front().work);
    const int64_t ticket = mark.stream->items.front().ticket;
    mark.stream->items.pop_front();
    if (work) work();
    mark.stream->finished_ticket = ticket;
  }
}

void run_up_to(Mark mark) {
  if (reached(mark)) return;
  const DeviceAccess access;
  streams().working = true;
  advance(mark);
  streams().working = false;
}

void push(cudaStream_t handle, Mark awaited, std::function<void()> work) {
  CUstream_st& stream = stream_of(handle);
  if (awaited.stream != nullptr) {
    int64_t& highest = awaited.stream->awaited_by[&stream];
    highest = std::max(highest, awaited.ticket);
    stream.seconds = std::max(stream.seconds, awaited.seconds);
  }
  stream.last_ticket = ++streams().tickets;
  stream.items.push_back({stream.last_ticket, awaited, std::move(work)});
  if (stream.items.size() > kQueueLength) run_up_to({&stream, stream.items[kQueueLength / 2].ticket});
}

[[gnu::destructor]] void print_counts() {
  if (!environment_switch("TEMPER_SIM_COUNTS")) return;
  fmt::print(stderr, "simulator: {} launches, {} host waits, {} overlapped uploads\n", counts().launches,
             counts().host_waits, counts().overlapped_uploads);
}

}  // namespace

cudaStream_t create_stream() { return &streams().all.emplace_back(); }
void destroy_stream(cudaStream_t stream) { stream_of(stream).destroyed = true; }

void push_work(cudaStream_t stream, std::function<void()> work) { push(stream, {}, std::move(work)); }
void push_wait(cudaStream_t stream, Mark awaited) { push(stream, awaited, nullptr); }
Mark mark_of(cudaStream_t stream) {
  return {&stream_of(stream), stream_of(stream).last_ticket, stream_of(stream).seconds};
}

void take_time(cudaStream_t stream, double seconds) { stream_of(stream).seconds += seconds; }

void enqueue(cudaStream_t stream, std::function<void()> work) {
  ++streams().counts.launches;
  push_work(stream, std::move(work));
  streams().latest_launch = mark_of(stream);
}

void count_upload(cudaStream_t stream) {
  const Mark launch = streams().latest_launch;
  if (!has_finished(launch) && !follows(stream, launch)) ++streams().counts.overlapped_uploads;
}

void wait_for(Mark mark) {
  ++streams().counts.host_waits;
  if (mark.stream != nullptr) mark.stream->awaited_by_host = std::max(mark.stream->awaited_by_host, mark.ticket);
  run_up_to(mark);
}

void wait_for_all_streams() {
  ++streams().counts.host_waits;
  std::vector<Mark> ends;
  for (CUstream_st& stream : streams().all) {
    ends.push_back({&stream, stream.last_ticket});
    stream.awaited_by_host = stream.last_ticket;
  }
  // What was queued last runs first, so that the order of the host's calls orders nothing.
  std::sort(ends.begin(), ends.end(), [](Mark a, Mark b) { return a.ticket > b.ticket; });
  for (const Mark end : ends) run_up_to(end);
}

void run_for_peer(Mark mark) { streams().working ? advance(mark) : run_up_to(mark); }

bool follows(cudaStream_t stream, Mark mark) {
  if (mark.stream == nullptr || mark.stream == &stream_of(stream)) return true;
  return std::max(mark.stream->awaited_by[&stream_of(stream)], mark.stream->awaited_by_host) >= mark.ticket;
}

bool has_finished(Mark mark) { return mark.stream == nullptr || mark.stream->finished_ticket >= mark.ticket; }

Counts counts() { return streams().counts; }

}  // namespace temper::sim
