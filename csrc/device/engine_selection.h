// Chooses the engine for a group's collectives on a device.
#pragma once

#include "device/engine_vote.h"
#include "device/vendor_backend.h"
#include "runtime/group.h"

namespace ucc_safe {

// Takes the first engine in UCC_SAFE_ENGINES that passes its self-test on all ranks, or else host
// memory and the group's CPU engine. Thread-safe unless a method says otherwise.
class EngineSelection {
 public:
  enum class Path : std::uint8_t { Undecided, Vendor, Ucc, Host };

  // Calls `make_vendor` at once, unless a rank is known to lack that library.
  EngineSelection(std::shared_ptr<Group> group, c10::Device device,
                  const std::function<std::shared_ptr<VendorBackend>()>& make_vendor);

  // Call only from the body of a collective.
  Task decide(Guard& guard, const std::shared_ptr<Store>& store, Seconds timeout);

  Path path() const { return path_; }
  // Null unless the path is Ucc.
  const std::shared_ptr<Transport>& transport() const { return transport_; }

  // This rank's NCCL or XCCL, or null if it could not be made.
  const std::shared_ptr<VendorBackend>& vendor() const { return vendor_; }
  // Even when UCC runs the collectives, the vendor's library carries messages and captured calls.
  bool vendor_is_connected() const { return vendor_is_connected_; }
  bool may_use_vendor() const {
    return vendor_ && (path_ == Path::Undecided || vendor_is_connected_);
  }
  // For DirectPath::device().
  std::uint64_t identity_for_messages() const { return may_use_vendor() ? identity_ : 0; }

  // These raise ValueError.
  void check_may_stage(CallKind call) const;
  void check_may_capture(CallKind call) const;

  // Adds the counts and the declined engines to `status`. Returns the engines in use, best first.
  std::vector<std::string> describe(Group::Status& status) const;

  std::atomic<std::uint64_t> vendor_calls{0};
  std::atomic<std::uint64_t> ucc_calls{0};

 private:
  struct Candidate {
    std::string name;
    std::optional<EngineVote::Refusal> refusal;
  };

  void list_candidates(const Job& job);
  Task try_ucc(EngineVote& vote, const std::shared_ptr<Store>& store, Seconds timeout);
  Task try_vendor(EngineVote& vote, Seconds timeout);
  void announce(Path path);

  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  const std::string device_type_;

  // Set by the constructor.
  bool may_stage_ = true;
  bool nobody_has_ucc_ = false;
  std::string vendor_name_;
  std::shared_ptr<VendorBackend> vendor_;
  std::string vendor_error_;    // why it could not be made
  std::uint64_t identity_ = 0;  // of the physical device

  // Only the driving thread uses these until the path is decided.
  std::vector<Candidate> candidates_;
  std::shared_ptr<Transport> transport_;

  std::atomic<Path> path_{Path::Host};
  std::atomic<bool> vendor_is_connected_{false};
};

}  // namespace ucc_safe
