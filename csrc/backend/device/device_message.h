// A send or recv of a device tensor.
#pragma once

#include "backend/device/device_call.h"

namespace ucc_safe {

// The group's mailbox matches it and compares its size. Its data then goes through the delegate if
// both ends can launch it now, and otherwise through host memory and the mailbox.
class DeviceMessage final : public DeviceCall {
 public:
  DeviceMessage(Step step, int tag, std::shared_ptr<Lane> lane);
  // As far as this end can. Once it has an owner, and before it is submitted.
  void choose_way();

  // For the Launcher. The batch's messages have one lane, and those that are agreed on are
  // launched.
  bool is_decided() const { return way_ != Way::Open || done(); }
  static void launch(std::vector<std::shared_ptr<DeviceMessage>> batch);

 private:
  enum class Way : std::uint8_t { Open, Delegate, Host };

  bool reserve_bypass() override;
  void on_bypass_decided(bool taken) override;
  bool download();  // polled on the copier's thread
  void launch_alone();
  void fail_group(const std::exception& error) const;
  const Mark& end() override;

  Step host_;
  std::atomic<Way> way_{Way::Open};

  std::mutex mutex_;
  std::optional<Mark> end_;
};

}  // namespace ucc_safe
