#include "runtime/group_builder.h"

#include "common/codec.h"
#include "diagnostics/crash.h"
#include "diagnostics/report.h"
#include "engines/local/local_engine.h"
#include "runtime/progress.h"

namespace ucc_safe {
namespace {

// A rank that leaves may have written its error to the store. This gives that time to be read.
constexpr Seconds kLeaveGrace = 200ms;

void configure_process(const GroupOptions& group_options, const Settings& settings,
                       std::uint64_t job) {
  if (group_options.is_side) {
    return;
  }
  const int rank = group_options.process_rank.value_or(group_options.group_info.own_global_rank());
  configure_log(settings.log_level, rank);
  configure_reports({hex(job), rank, group_options.world_size, settings.report_dir,
                     environment("TORCHELASTIC_ERROR_FILE")});
  handle_crashes(settings.crash_handlers);
}

class GroupBuilder {
 public:
  GroupBuilder(GroupOptions group_options, const EngineList& engines)
      : options_(std::move(group_options)),
        engines_(engines),
        store_client_(options_.store, options_.group_info, options_.timeout,
                      [this] { cancel_check(); }) {
    store_client_.set_stall_handler([this](Seconds silence) { blame_store(silence); });
  }

  std::shared_ptr<Group> run() {
    const int self = options_.group_info.own_global_rank();
    try {
      return build();
    } catch (const Interrupted& interrupted) {
      abandon(store_client_.failure({self},
                                    cat("rank ", self, " was interrupted", interrupted.remark)));
      throw;
    } catch (const Error& error) {
      abandon(error.failure());
      report({error_name(error.failure().kind), error.what(), "", error.failure().ranks, false});
      throw;
    } catch (const std::invalid_argument&) {
      throw;
    } catch (const std::exception& error) {
      const Failure failure = store_client_.failure({self}, failure_on(self, error).message);
      abandon(failure);
      throw Error(failure);
    }
  }

 private:
  std::shared_ptr<Group> build() {
    if (options_.job) {
      join_membership(random_word());  // until the group has its id
      rendezvous_ = std::make_unique<Rendezvous>(store_client_, "", options_.job->own_address());
    } else {
      start_job();
    }
    Job& job = *options_.job;
    if (options_.is_world) {
      configure_process(options_, job.settings(), rendezvous_->nonce());
    }
    join_membership(rendezvous_->nonce());
    Progress::instance().start();
    program_hooks.start_threads();
    await_links();

    Vote vote(*rendezvous_);
    const EngineSetup setup{vote, store_client_,     options_.group_info, rendezvous_->nonce(),
                            job,  options_.job_ranks};
    Topology topology = choose_topology(engines_(job.settings()), setup, job, starts_job_);
    rendezvous_->finish();
    if (options_.is_world) {
      job.set_world_group(rendezvous_->nonce());
    }
    return std::make_shared<Group>(options_.group_info, std::move(topology),
                                   std::move(membership_));
  }

  void start_job() {
    const Settings settings = read_settings();
    configure_process(options_, settings, 0);
    Job::JoinRequest join_request{settings, options_.device_engines};
    rendezvous_ = std::make_unique<Rendezvous>(store_client_, join_request.payload(), "");
    configure_process(options_, settings, rendezvous_->nonce());
    options_.job = std::make_shared<Job>(std::move(join_request), *rendezvous_);
    options_.job_ranks = options_.job->world();
  }

  void join_membership(GroupId group) {
    membership_ = std::make_unique<GroupMembership>(options_.job, group, options_.group_info,
                                                    options_.job_ranks, options_.timeout);
  }

  // Once the failure detector is connected, other ranks will notice if this one leaves or dies.
  void await_links() {
    const FailureDetector& detector = options_.job->view().detector();
    store_client_.wait_until(
        [&] {
          if (!detector.connected()) {
            store_client_.peek("ping");  // the peer may be stuck in the store
          }
          return detector.connected();
        },
        10s);
  }

  void cancel_check() {
    program_hooks.check_signals();

    auto loss = membership_ ? find_loss() : std::nullopt;
    if (!loss && options_.is_cancelled()) {
      throw cancellation(options_.group_info);
    }
    if (loss && !since_loss_) {
      since_loss_.emplace();
    } else if (loss && since_loss_->elapsed() > kLeaveGrace) {
      if (loss->kind != Failure::Kind::Bootstrap) {
        loss->message = store_client_.failure({}, loss->message).message;
      }
      throw Error(*loss);
    }
  }

  std::optional<Failure> find_loss() const {
    const Job& job = *options_.job;
    auto loss = membership_->loss_blocking_setup();
    if (!loss && !options_.is_world) {
      if (auto shrink = job.shrink_cause()) {
        return shrink;
      }
      loss = membership_->first_to_leave_job();
    }
    // The root cause may be the loss of a rank outside this group.
    const auto first = loss ? job.first_loss() : std::nullopt;
    if (first && !contains(options_.group_info.ranks, first->ranks[0]) &&
        !contains(loss->ranks, first->ranks[0])) {
      loss->message += "\n  Before that, " + first->message;
      loss->ranks.insert(std::ranges::upper_bound(loss->ranks, first->ranks[0]), first->ranks[0]);
    }
    return loss;
  }

  // Throws if a lost rank explains why the store hangs, which is more useful than a timeout. That
  // rank may be outside this group.
  void blame_store(Seconds silence) const {
    if (!options_.job) {
      return;
    }
    const Job& job = *options_.job;
    const std::vector<int> world = job.world();
    const auto peer_states = job.view().peer_states();
    const bool is_file = options_.store->is_file();
    for (int rank = 0; rank < std::ssize(world); ++rank) {
      const auto found = peer_states.find(world[rank]);
      if (found == peer_states.end()) {
        continue;
      }
      const PeerState& peer_state = found->second.value;
      const auto blame = [&](const char* remark) {
        Failure loss = job.loss(world[rank], rank, peer_state, true);
        loss.message = store_client_.failure({}, loss.message + remark).message;
        return Error(loss);
      };
      const bool is_unreachable = peer_state.kind == PeerState::Kind::Unreachable;
      const Seconds peer_timeout = job.settings().peer_timeout;
      if (is_file) {
        if (is_unreachable && silence > peer_timeout / 2) {
          throw blame(", and may hold the lock of the store's file");
        }
      } else if (rank == 0 && is_unreachable) {
        throw blame(", and so has the store");
      } else if (rank == 0 && silence > peer_timeout) {  // it left, so the detector ignores it
        throw blame("\n  The store, which it usually hosts, does not answer.");
      } else if (starts_job_ && is_unreachable && silence > peer_timeout / 2) {
        // A rank that still waits for the store has not connected yet, so it only seems
        // unreachable.
        throw Error(store_client_.failure(
            {0}, "the store does not answer (rank 0 or its launcher usually hosts it)"));
      }
    }
  }

  // Reports the failure through both the store and the job, since some ranks may have finished.
  void abandon(const Failure& failure) {
    if (rendezvous_) {
      rendezvous_->abandon(failure);
    }
    if (rendezvous_ && membership_) {
      membership_->announce_leave({0, true, failure});
    }
  }

  GroupOptions options_;
  const bool starts_job_ = !options_.job;

  const EngineList& engines_;
  StoreClient store_client_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::unique_ptr<GroupMembership> membership_;
  std::optional<Stopwatch> since_loss_;
};

}  // namespace

Error cancellation(const GroupInfo& group_info) {
  const int self = group_info.own_global_rank();
  return {Failure::Kind::Aborted,
          {self},
          cat("cannot make group \"", group_info.name, "\": rank ", self,
              " was stopped by abort() or destroy_process_group()")};
}

std::shared_ptr<Group> build_group(GroupOptions group_options, const EngineList& engines) {
  if (group_options.group_info.size() > 1) {
    return GroupBuilder(std::move(group_options), engines).run();
  }
  if (group_options.is_world) {
    configure_process(group_options,
                      group_options.job ? group_options.job->settings() : read_settings(),
                      random_word());
  }
  Topology topology;
  topology.inter_node = {"local", make_local_engine()};
  return std::make_shared<Group>(std::move(group_options.group_info), std::move(topology), nullptr);
}

}  // namespace ucc_safe
