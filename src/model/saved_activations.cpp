#include "temper/model/saved_activations.hpp"

#include <array>

#include "temper/device/handoff.hpp"

namespace temper {
namespace {

// A stack in the arena, which grows through forward and shrinks through backward.
class ResidentActivations final : public SavedActivations {
 public:
  ResidentActivations(Ops& ops, std::span<const Block> blocks, const ActivationPolicy& policy)
      : ops_(ops), blocks_(blocks), policy_(policy) {}

  Tensor begin_pass(int64_t rows) override { return push(rows); }

  Forward begin_forward(int layer) override {
    Layer& own = layers_[layer];
    own.buffers = blocks_[layer].allocate(ops_, own.views, policy_.mode_of(layer), layer);
    const Block::Activations kept = own.views;
    return {kept, push(kept.x.rows())};
  }

  void end_forward(int /*layer*/) override {}

  Block::Activations begin_backward(int layer) override {
    layers_.resize(layer + 1);
    return layers_.back().views;
  }

  void end_backward(int layer) override { layers_.resize(layer); }

 private:
  struct Layer {
    Buffer x;
    std::vector<Buffer> buffers;
    Block::Activations views;
  };

  Tensor push(int64_t rows) {
    const auto layer = static_cast<int>(layers_.size());
    Layer& top = layers_.emplace_back(Layer{blocks_.front().allocate_input(ops_, rows, layer)});
    return top.views.x = top.x;
  }

  Ops& ops_;
  std::span<const Block> blocks_;
  ActivationPolicy policy_;
  std::vector<Layer> layers_;
};

// The device has two layers' worth: one computes while the other travels on Stream::copy. So in forward, layer i
// leaves during i + 1; in backward, it returns during i + 1; and the last two layers never leave.
// There are three inputs, since a layer also writes the next one's.
class OffloadedActivations final : public SavedActivations {
 public:
  OffloadedActivations(Ops& ops, std::span<const Block> blocks, const ActivationPolicy& policy)
      : ops_(ops),
        block_(blocks.front()),
        mode_(policy.mode_of(0)),
        travellers_(std::max(0, static_cast<int>(blocks.size()) - kSlots)),
        layer_bytes_(bytes_of_a_layer(policy.most_rows)),
        host_(ops.runtime(), travellers_ * layer_bytes_),
        handoff_(ops.runtime()),
        copied_{ops.runtime().create_event(), ops.runtime().create_event()} {
    require(policy.mode_of(static_cast<int>(blocks.size()) - 1) == mode_, "offloaded layers recompute differently");
  }

  Tensor begin_pass(int64_t rows) override {
    for (Buffer& input : inputs_) input = block_.allocate_input(ops_, rows, -1);
    for (Slot& slot : slots_) {
      slot.views = {.x = inputs_[0]};
      slot.buffers = block_.allocate(ops_, slot.views, mode_, -1);
    }
    return inputs_[0];
  }

  Forward begin_forward(int layer) override { return {take_slot(layer), input_of(layer + 1)}; }

  void end_forward(int layer) override {
    if (layer >= travellers_) return;
    copy(layer, [&](Tensor device, std::byte* host) {
      ops_.runtime().copy_to_host(host, device.data(), device.bytes(), Stream::copy);
    });
  }

  Block::Activations begin_backward(int layer) override { return take_slot(layer); }

  void end_backward(int layer) override {
    if (layer >= kSlots) {
      copy(layer - kSlots, [&](Tensor device, std::byte* host) {
        ops_.runtime().copy_to_device(device.data(), host, device.bytes(), Stream::copy);
      });
    }
    if (layer > 0) return;
    slots_ = {};
    inputs_ = {};
  }

 private:
  static constexpr int kSlots = 2;

  struct Slot {
    std::vector<Buffer> buffers;
    Block::Activations views;
  };

  int64_t bytes_of_a_layer(int64_t rows) const {
    const Buffer x = block_.allocate_input(ops_, rows, -1);
    Block::Activations views{.x = x};
    int64_t bytes = round_up(x.bytes(), Arena::kAlignment);
    for (const Buffer& kept : block_.allocate(ops_, views, mode_, -1))
      bytes += round_up(with_margin(kept).bytes(), Arena::kAlignment);
    return bytes;
  }

  Tensor input_of(int layer) const { return inputs_[layer % inputs_.size()]; }

  Block::Activations take_slot(int layer) const {
    copied_[layer % kSlots]->make_wait(Stream::compute);
    Block::Activations views = slots_[layer % kSlots].views;
    views.x = input_of(layer);
    return views;
  }

  // Once the compute queued so far is done, move(device tensor, its place on the host) for each of the layer's.
  template <class Move>
  void copy(int layer, Move move) const {
    const Range range("offload", layer);
    handoff_(Stream::compute, Stream::copy);
    int64_t offset = 0;
    const auto move_next = [&](Tensor tensor) {
      require(offset + tensor.bytes() <= layer_bytes_, "a pass of {} rows is beyond the planned", tensor.rows());
      move(tensor, host_.data() + layer * layer_bytes_ + offset);
      offset += round_up(tensor.bytes(), Arena::kAlignment);
    };
    move_next(input_of(layer));
    for (const Buffer& kept : slots_[layer % kSlots].buffers) move_next(with_margin(kept));
    copied_[layer % kSlots]->record(Stream::copy);
  }

  Ops& ops_;
  const Block& block_;  // all have the same shapes
  Recompute mode_;
  int travellers_;
  int64_t layer_bytes_;
  PinnedMemory host_;
  Handoff handoff_;
  std::array<std::unique_ptr<Event>, kSlots> copied_;
  std::array<Buffer, kSlots + 1> inputs_;
  std::array<Slot, kSlots> slots_;
};

}  // namespace

std::unique_ptr<SavedActivations> make_saved_activations(Ops& ops, std::span<const Block> blocks,
                                                         const ActivationPolicy& policy) {
  if (policy.offload) return std::make_unique<OffloadedActivations>(ops, blocks, policy);
  return std::make_unique<ResidentActivations>(ops, blocks, policy);
}

}  // namespace temper
