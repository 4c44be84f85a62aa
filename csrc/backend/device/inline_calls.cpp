#include "backend/device/inline_calls.h"

#include <ATen/ATen.h>

#include "backend/staging.h"

namespace ucc_safe {
namespace {

// Made after its work has been enqueued, so it ends where it starts.
class InlineCall final : public DeviceCall {
 public:
  InlineCall(Steps steps, std::shared_ptr<Lane> lane, bool captured)
      : DeviceCall(std::move(steps), std::move(lane)) {
    if (captured) {
      settle_without_group();
    }
  }

 private:
  const Mark& end() override { return start_; }
};

void copy_to_self(const Step& step) {
  const BelowAutograd guard;
  const at::Tensor& output = step.out.tensors[0];
  if (!step.in.tensors.empty()) {
    const at::Tensor& input = step.in.tensors[0];
    output.copy_((input.is_alias_of(output) ? input.clone() : input).reshape(output.sizes()));
  }
  if (step.factor != 1) {
    output.mul_(step.factor);
  }
}

}  // namespace

TensorCallPtr make_local_call(Steps steps, std::shared_ptr<Lane> lane) {
  const bool failed = lane->group().status().failure.has_value();
  if (!failed) {
    std::ranges::for_each(steps, copy_to_self);
  }
  const bool captured = !failed && is_capturing(current_stream(lane->device()));
  return std::make_shared<InlineCall>(std::move(steps), std::move(lane), captured);
}

TensorCallPtr make_captured_call(Steps steps, int tag, std::shared_ptr<Lane> lane, Steps* batch) {
  if (const auto failure = lane->group().status().failure) {
    throw Error(*failure);
  }
  const Signature& signature = steps.front().signature;
  const auto require = [&](bool condition, const char* reason) {
    TORCH_CHECK_VALUE(condition, call_name(signature.kind),
                      " cannot be captured in a graph: ", reason);
  };
  require(lane->way() != Lane::Way::Open,
          "run one collective on this group and device before the capture");
  require(lane->has_delegate(), "only NCCL can be captured, and this group does not have it");
  require(is_message(signature.kind) ? tag == 0 && signature.rank != Signature::kNoRank
                                     : std::ranges::all_of(steps, FlatCall::can_express),
          is_message(signature.kind) ? "there, a message needs its peer and has no tag"
                                     : "this call needs the host");
  // The launcher lets go of a call a moment after its waiter has returned.
  for (Stopwatch waited; lane->unlaunched > 0 && waited.elapsed() < 1s;) {
    std::this_thread::yield();
  }
  require(lane->unlaunched == 0, "wait for this group's earlier calls before the capture");

  if (is_message(signature.kind) && batch != nullptr) {
    batch->push_back(steps.front());
  } else if (is_message(signature.kind)) {
    lane->delegate().exchange(steps);
  } else {
    for (const Step& step : steps) {
      lane->delegate().launch(step);
    }
  }
  lane->flights().expect_replays();
  lane->count_launch();
  return std::make_shared<InlineCall>(std::move(steps), std::move(lane), true);
}

}  // namespace ucc_safe
