#include "device/engine_selection.h"

#include "device/transfer.h"
#include "engines/ucc/ucc_engine.h"
#include "tensors/cpu_engines.h"
#include "tensors/interpreter.h"
#include "tensors/validation.h"

namespace ucc_safe {
namespace {

constexpr std::string_view kUccName = "ucc";

}  // namespace

EngineSelection::EngineSelection(std::shared_ptr<Group> group, c10::Device device,
                                 const std::function<std::shared_ptr<VendorBackend>()>& make_vendor)
    : group_(std::move(group)),
      device_(device),
      device_type_(c10::DeviceTypeName(device.type(), true)) {
  const std::shared_ptr<Job> job = group_->job();
  if (!job) {
    return;
  }
  may_stage_ = names_cpu_engine(job->settings());
  list_candidates(*job);
  for (const Candidate& candidate : candidates_) {
    path_ = Path::Undecided;
    if (candidate.name != kUccName && !candidate.refusal) {
      vendor_name_ = candidate.name;
      try {
        identity_ =
            mix(checksum(python::identify_device(device)), job->member(job->self()).host.id) | 1;
        vendor_ = make_vendor();
      } catch (const EngineError& error) {
        vendor_error_ = error.what();
      }
    }
  }
}

// Ranks exchanged their lists of device engines when the job started.
void EngineSelection::list_candidates(const Job& job) {
  for (const std::string& name : job.settings().engines) {
    std::vector<std::string> reasons;
    bool is_for_this_type = false;
    for (const int job_rank : group_->job_ranks()) {
      const auto& engines = job.device_engines_of(job_rank);
      const auto found = std::ranges::find_if(engines, [&](const DeviceEngine& engine) {
        return engine.device_type == device_type_ && engine.name == name;
      });
      is_for_this_type |= found != engines.end();
      reasons.push_back(found != engines.end() ? found->missing
                                               : cat("its torch has no ", device_type_));
    }
    if (is_for_this_type) {
      candidates_.push_back({name, EngineVote::refusal_among(group_->group_info(), reasons)});
      nobody_has_ucc_ |= name == kUccName && !contains(reasons, "");
    }
  }
}

Task EngineSelection::decide(Guard& guard, const std::shared_ptr<Store>& store, Seconds timeout) {
  Path path = Path::Host;
  for (Candidate& candidate : candidates_) {
    const bool is_ucc = candidate.name == kUccName;
    if (is_ucc && path == Path::Vendor) {
      candidate.refusal.reset();  // it was never needed
    } else if (!candidate.refusal) {
      EngineVote vote(guard, group_->group_info(), candidate.name);
      Task test = is_ucc ? try_ucc(vote, store, timeout) : try_vendor(vote, timeout);
      co_await std::move(test);
      candidate.refusal = vote.refusal();
      if (!candidate.refusal && path == Path::Host) {
        path = is_ucc ? Path::Ucc : Path::Vendor;
      }
    }
  }
  path_ = path;
  announce(path);
}

Task EngineSelection::try_ucc(EngineVote& vote, const std::shared_ptr<Store>& store,
                              Seconds timeout) {
  const auto made = std::make_shared<std::shared_ptr<Transport>>();
  const EngineVote::SelfTest test = [made, group = group_, job = group_->job(), store,
                                     device = device_](const CancelCheck& cancel_check) {
    std::shared_ptr<Transport> tested;
    StoreClient store_client(store, group->group_info(), 30s, [&] {
      cancel_check();
      if (tested) {
        tested->poll_ignoring_errors();  // peers may still need this rank's last answers
      }
    });
    Rendezvous rendezvous(store_client, "", job->own_address());
    Vote setup(rendezvous);
    setup.run([&] {
      const auto transport = make_ucc_transport(
          {setup, store_client, group->group_info(), group->id(), *job, group->job_ranks()},
          device.is_cuda());
      self_test(transport, group->group_info(), device, cancel_check);
      tested = transport;
      setup.agree();
    });
    rendezvous.finish();
    *made = tested;
  };
  co_await vote.run(device_, test, timeout);
  if (!vote.refusal()) {
    transport_ = *made;
    group_->adopt(transport_);
  }
}

Task EngineSelection::try_vendor(EngineVote& vote, Seconds timeout) {
  co_await vote.compare_devices(identity_, vendor_error_);
  if (!vote.refusal()) {
    const EngineVote::SelfTest test = [vendor = vendor_](const CancelCheck&) {
      vendor->connect_for_collectives();
    };
    co_await vote.run(device_, test, timeout);
  }
  vendor_is_connected_ = !vote.refusal();
  if (vote.refusal() && vendor_) {
    vendor_->end_in_background(false);  // its test may still hold the device
  }
}

void EngineSelection::announce(Path path) {
  const std::string other_path = vendor_is_connected_ ? vendor_name_ : "host memory";
  const std::string outcome =
      path == Path::Ucc
          ? cat(device_type_, " collectives go through ucc and messages through ", other_path)
          : cat(device_type_, " tensors go through ", other_path);
  std::vector<int> ranks;
  std::vector<std::string> causes;
  for (const auto& [name, refusal] : candidates_) {
    // Most UCC builds have no device plugins, so that is not worth a warning.
    if (refusal && (name != kUccName || !nobody_has_ucc_)) {
      ranks = refusal->ranks;
      causes.push_back(cat(name, " was declined by ", refusal->reason));
    }
  }
  const std::string cause = join(causes, "; ");
  if (path == Path::Host && !may_stage_) {
    throw Error(Failure::Kind::Bootstrap, ranks,
                cat(cause, ", and UCC_SAFE_ENGINES names no other engine for these tensors"));
  }
  const GroupInfo& group_info = group_->group_info();
  const auto job = group_->job();
  if (!cause.empty() && group_info.rank == 0 && job && job->is_first_warning(cause)) {
    log(Level::Warning, cat(outcome, ", because ", cause));
  }
  log(Level::Info, cat("in group \"", group_info.name, "\", ", outcome));
}

void EngineSelection::check_may_stage(CallKind call) const {
  UCC_SAFE_CHECK_ARGUMENT(
      may_stage_, call_name(call), ": this call on ", device_,
      " must go through host memory, but UCC_SAFE_ENGINES names no engine for that; "
      "add shm, ucc or gloo");
}

void EngineSelection::check_may_capture(CallKind call) const {
  UCC_SAFE_CHECK_ARGUMENT(
      path_ != Path::Undecided, call_name(call),
      " cannot be captured in a graph: run one collective on this group and device "
      "before the capture");
  UCC_SAFE_CHECK_ARGUMENT(
      vendor_is_connected_, call_name(call),
      " cannot be captured in a graph: only NCCL can be captured, and this group "
      "does not have it");
}

std::vector<std::string> EngineSelection::describe(Group::Status& status) const {
  const std::string ucc = "ucc on " + device_type_;  // UCC may serve the CPU as well
  std::vector<std::string> engines = may_stage_ ? status.engines : std::vector<std::string>();
  if (vendor_is_connected_ || vendor_calls > 0) {
    engines.insert(engines.begin(), vendor_name_);
    status.calls[vendor_name_] = vendor_calls;
  }
  if (path_ == Path::Ucc) {
    std::erase(engines, kUccName);
    engines.emplace(engines.begin(), kUccName);
    status.calls[ucc] = ucc_calls;
  }
  if (path_ != Path::Undecided) {
    for (const auto& [name, refusal] : candidates_) {
      if (refusal) {
        status.declined[name == kUccName ? ucc : name] = refusal->reason;
      }
    }
  }
  return engines;
}

}  // namespace ucc_safe
