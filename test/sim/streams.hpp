#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

// Nothing runs until the host waits, and then only what it waits for.
namespace temper::sim {

// All that was queued on a stream up to some moment. A default one is nothing.
struct Mark {
  cudaStream_t stream = nullptr;
  int64_t ticket = 0;  // of the last item; tickets rise across all streams
  double seconds = 0;  // on the stream's made-up clock
};

cudaStream_t create_stream();
void destroy_stream(cudaStream_t stream);  // its queued work remains

void push_work(cudaStream_t stream, std::function<void()> work);
void push_wait(cudaStream_t stream, Mark awaited);
Mark mark_of(cudaStream_t stream);

// Call it before a copy to the device is queued on `stream`.
void count_upload(cudaStream_t stream);

// Each is one wait of the host.
void wait_for(Mark mark);
void wait_for_all_streams();

// For work that another process is waiting for. Queued work may call it, for a mark that is older than itself.
void run_for_peer(Mark mark);

// Whether what is queued on `stream` next must run after `mark`: that is its own, or it or the host has awaited it.
bool follows(cudaStream_t stream, Mark mark);

// Runs nothing, and any thread may ask.
bool has_finished(Mark mark);

}  // namespace temper::sim
