#pragma once

#include <memory>

#include "temper/device/runtime.hpp"

namespace temper {

// Makes one stream's later work wait for all that another has queued so far. The host waits for neither.
class Handoff {
 public:
  explicit Handoff(Runtime& runtime) : event_(runtime.create_event()) {}

  void operator()(Stream from, Stream to) const {
    event_->record(from);
    event_->make_wait(to);
  }

 private:
  std::unique_ptr<Event> event_;
};

}  // namespace temper
