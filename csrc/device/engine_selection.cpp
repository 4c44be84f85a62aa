#include "device/engine_selection.h"

#include "device/transfer.h"
#include "engines/ucc/ucc_engine.h"
#include "tensors/cpu_engines.h"

namespace ucc_safe {
namespace {

constexpr std::string_view kUccName = "ucc";

}  // namespace

EngineSelection::EngineSelection(std::shared_ptr<Group> group, c10::Device device,
                                 const std::function<Vendor()>& make_vendor)
    : group_(std::move(group)), device_(device) {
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
      vendor_ = make_vendor();
    }
  }
}

// Ranks exchanged their lists of device engines when the job started.
void EngineSelection::list_candidates(const Job& job) {
  const std::string type = c10::DeviceTypeName(device_.type(), true);
  for (const std::string& name : job.settings().engines) {
    std::vector<std::string> reasons;
    bool is_for_this_type = false;
    for (const int job_rank : group_->job_ranks()) {
      const auto& engines = job.device_engines_of(job_rank);
      const auto found = std::ranges::find_if(engines, [&](const DeviceEngine& engine) {
        return engine.device_type == type && engine.name == name;
      });
      is_for_this_type |= found != engines.end();
      reasons.push_back(found != engines.end() ? found->missing : cat("its torch has no ", type));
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
  co_await vote.compare_devices(vendor_.identity, vendor_.error);
  if (!vote.refusal()) {
    const EngineVote::SelfTest test = [backend = vendor_.backend,
                                       device = device_](const CancelCheck&) {
      backend->connect_for_collectives(device);
    };
    co_await vote.run(device_, test, timeout);
  }
  vendor_is_connected_ = !vote.refusal();
  if (vote.refusal() && vendor_.backend) {
    end_in_background(vendor_.backend, device_, false);  // its test may still hold the device
  }
}

void EngineSelection::announce(Path path) {
  const std::string type = c10::DeviceTypeName(device_.type(), true);
  const std::string outcome = path == Path::Vendor ? cat(type, " tensors go through ", vendor_name_)
                              : path == Path::Host
                                  ? cat(type, " tensors go through host memory")
                                  : cat(type, " collectives go through ucc and messages through ",
                                        vendor_is_connected_ ? vendor_name_ : "host memory");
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

std::map<std::string, std::string> EngineSelection::refusals() const {
  std::map<std::string, std::string> refusals;
  if (path_ != Path::Undecided) {
    for (const auto& [name, refusal] : candidates_) {
      if (refusal) {
        refusals[name] = refusal->reason;
      }
    }
  }
  return refusals;
}

}  // namespace ucc_safe
