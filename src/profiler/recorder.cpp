#include "src/profiler/recorder.hpp"

#include <unistd.h>

#include <algorithm>

#include "temper/core/text.hpp"

namespace temper::recording {

Recorder::Recorder(Arena& arena, GpuTracer* tracer, const RecorderOptions& options)
    : arena_(arena), tracer_(tracer), options_(options) {
  recording_.thread = gettid();
  arena_.listen(this);
  recording_.begin = now();
  for (MemoryChange& change : recording_.changes) change.time = recording_.begin;
}

template <class Append>
void Recorder::keep(int64_t bytes, Append append) noexcept {
  bytes_ += bytes;
  // However low the limit, a window has the tensors that it starts with and its first step.
  if (bytes_ > options_.memory_limit && !recording_.ranges.empty()) return stop();
  try {
    append();
  } catch (const std::bad_alloc&) {
    stop();
  }
}

void Recorder::begin(const RangeInfo& range) noexcept {
  if (range.operands.empty()) return open(range, HostRange::Kind::scope);
  const bool collective = range.name.find(':') != std::string_view::npos;  // "nccl:all_reduce"
  if (collective || options_.ops) return open(range, collective ? HostRange::Kind::collective : HostRange::Kind::op);
  if (!stopped_) keep(0, [&] { open_.push_back(kUnrecorded); });
}

void Recorder::open(const RangeInfo& range, HostRange::Kind kind) noexcept {
  const auto operands = options_.shapes ? range.operands : std::span<const ConstTensor>();
  const auto append = [&] {
    const int64_t first_operand = std::ssize(recording_.operands);
    for (const ConstTensor& operand : operands) {
      recording_.operands.push_back({operand.shape(), operand.dtype(), static_cast<bool>(operand)});
    }
    const int64_t parent = open_.empty() ? -1 : open_.back();
    open_.push_back(kUnrecorded);
    const int64_t time = now();
    recording_.ranges.push_back({range.name, range.index, time, time, range.cost, parent, first_operand,
                                 static_cast<int32_t>(operands.size()), kind});
    open_.back() = std::ssize(recording_.ranges) - 1;
    if (tracer_ != nullptr) tracer_->push_range(open_.back() + 1);
  };
  if (!stopped_) keep(static_cast<int64_t>(sizeof(HostRange) + operands.size() * sizeof(Operand)), append);
  if (stopped_) ++ranges_left_out_;
}

void Recorder::end() noexcept {
  if (open_.empty()) return;  // it was closed when recording stopped
  const int64_t place = open_.back();
  open_.pop_back();
  if (place == kUnrecorded) return;
  if (tracer_ != nullptr) tracer_->pop_range();
  recording_.ranges[place].end = now();
}

void Recorder::allocated(size_t id, const Allocation& allocation) noexcept {
  if (stopped_) return;
  keep(sizeof(TensorRecord) + sizeof(MemoryChange), [&] {
    tensor_by_id_.resize(std::max(tensor_by_id_.size(), id + 1));
    tensor_by_id_[id] = static_cast<int32_t>(recording_.tensors.size());
    recording_.tensors.push_back(
        {std::string(allocation.label.name), allocation.label.layer, allocation.category, allocation.tensor});
    recording_.changes.push_back({now(), tensor_by_id_[id], true});
  });
}

void Recorder::released(size_t id, const Allocation& /*allocation*/) noexcept {
  keep(sizeof(MemoryChange), [&] { recording_.changes.push_back({now(), tensor_by_id_[id], false}); });
}

void Recorder::stop() noexcept {
  if (stopped_) return;
  stopped_ = true;
  arena_.listen(nullptr);
  while (!open_.empty()) end();
  recording_.end = now();
}

Recording Recorder::finish() {
  if (stopped_) {
    const auto step = std::find_if(recording_.ranges.rbegin(), recording_.ranges.rend(),
                                   [](const HostRange& range) { return range.kind == HostRange::Kind::step; });
    recording_.host_cut = fmt::format("recording reached profiler.memory_limit in {}, and left out the {} later ranges",
                                      step != recording_.ranges.rend() ? step->label() : "its first step",
                                      format_count(ranges_left_out_));
  }
  stop();
  return std::move(recording_);
}

}  // namespace temper::recording
