#pragma once

#include <array>
#include <memory>
#include <string>

#include "temper/device/backend.hpp"
#include "temper/device/communicator.hpp"

namespace temper {

// Names a communicator that is about to be made. One member makes it, and all must get it.
struct NcclId {
  std::array<char, 128> bytes;
};

using GpuUuid = std::array<char, 16>;

struct NcclProgress {
  uint64_t finished = 0;  // collectives
  std::string waiting;    // the oldest unfinished one, once its stream has reached it
  std::string error;      // what NCCL has found in the background
};

// This process's NCCL communicators, on one GPU. They are destroyed with it, which their other members must do too.
class Nccl {
 public:
  virtual ~Nccl() = default;

  virtual int version() const = 0;  // 22809 for 2.28.9
  virtual GpuUuid gpu() const = 0;
  virtual NcclId new_id() = 0;

  // Waits for the other members. `group` names it in messages.
  virtual Transport& connect(const NcclId& id, int rank, int size, std::string group) = 0;

  virtual void drain() noexcept = 0;  // the host waits for all that is queued

  // Another thread may call these two.
  virtual NcclProgress progress() = 0;
  virtual void abort() noexcept = 0;  // returns within 3 s, whatever NCCL does; later collectives throw
};

// `backend` must be a GPU's, and outlive it. A missing library is a RunError that says how to get it.
std::unique_ptr<Nccl> open_nccl(Backend& backend);

}  // namespace temper
