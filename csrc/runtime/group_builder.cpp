#include "runtime/group_builder.h"

#include <numeric>

#include "common/codec.h"
#include "diagnostics/report.h"

namespace ucc_safe {
namespace {

// Lets the error that a departing rank left in the store arrive before its departure is blamed.
constexpr Seconds kGrace = 200ms;

void introduce_process(const Charter& charter, const Settings& settings, std::uint64_t job,
                       const Surroundings& surroundings) {
  const int rank = charter.party.own_global_rank();
  configure_log(settings.log_level, rank);
  configure_reports({hex(job), rank, charter.world_size, settings.report_dir,
                     environment("TORCHELASTIC_ERROR_FILE")});
  handle_crashes(settings.crash_handlers, surroundings.dump_stacks);
}

class Founding {
 public:
  Founding(Charter charter, const Surroundings& surroundings)
      : charter_(std::move(charter)),
        surroundings_(surroundings),
        meeting_(charter_.store, charter_.party, charter_.timeout, [this] { watch(); }) {
    meeting_.set_store_watch([this](Seconds silence) { blame_store(silence); });
  }

  std::shared_ptr<Group> run() {
    const int self = charter_.party.own_global_rank();
    try {
      return found();
    } catch (const Interrupted&) {
      abandon(meeting_.failure({self}, cat("rank ", self, " was interrupted")));
      throw;
    } catch (const Error& error) {
      abandon(error.failure());
      report({error_name(error.failure().kind), error.what(), "", error.failure().ranks, false});
      throw;
    } catch (const std::invalid_argument&) {
      throw;
    } catch (const std::exception& error) {
      const Failure failure = meeting_.failure({self}, failure_on(self, error).message);
      abandon(failure);
      throw Error(failure);
    }
  }

 private:
  std::shared_ptr<Group> found() {
    if (charter_.job) {
      attend(random_word());  // until the group has its id
      rendezvous_ = std::make_unique<Rendezvous>(meeting_, "");
    } else {
      start_job();
    }
    Job& job = *charter_.job;
    if (charter_.is_world) {
      introduce_process(charter_, job.settings(), rendezvous_->nonce(), surroundings_);
    }
    attend(rendezvous_->nonce());
    await_links();

    Vote vote(*rendezvous_);
    const EngineSetup setup{vote, meeting_,        charter_.party, rendezvous_->nonce(),
                            job,  charter_.members};
    Route route = choose_route(surroundings_.candidates(job.settings()), setup, job, starts_job_);
    rendezvous_->finish();
    if (charter_.is_world) {
      job.set_world_group(rendezvous_->nonce());
    }
    return std::make_shared<Group>(charter_.party, std::move(route), std::move(attendance_),
                                   calls_);
  }

  void start_job() {
    const Settings settings = read_settings();
    introduce_process(charter_, settings, 0, surroundings_);
    Job::Application application(settings, charter_.device_engines);
    rendezvous_ = std::make_unique<Rendezvous>(meeting_, application.payload());
    introduce_process(charter_, settings, rendezvous_->nonce(), surroundings_);
    charter_.job =
        std::make_shared<Job>(std::move(application), *rendezvous_, surroundings_.python_stacks);
    charter_.members = charter_.job->world();
  }

  void attend(GroupId group) {
    attendance_ =
        std::make_unique<Attendance>(charter_.job, group, charter_.party, charter_.members, calls_);
  }

  // With its links up, this rank cannot leave or die unnoticed.
  void await_links() {
    const Monitor& monitor = charter_.job->board().monitor();
    meeting_.wait_until(
        [&] {
          if (!monitor.connected()) {
            meeting_.peek("ping");  // the peer may be stuck in the store
          }
          return monitor.connected();
        },
        10s);
  }

  void watch() {
    surroundings_.watch();
    auto obstacle = attendance_ ? find_obstacle() : std::nullopt;
    if (obstacle && !since_obstacle_) {
      since_obstacle_.emplace();
    } else if (obstacle && since_obstacle_->elapsed() > kGrace) {
      if (obstacle->kind != Failure::Kind::Bootstrap) {
        obstacle->message = meeting_.failure({}, obstacle->message).message;
      }
      throw Error(*obstacle);
    }
  }

  std::optional<Failure> find_obstacle() const {
    const Job& job = *charter_.job;
    auto obstacle = attendance_->obstacle_to_start();
    if (!obstacle && !charter_.is_world) {
      if (auto shrink = job.board().shrink_of(job.world_group())) {
        return shrink;
      }
      obstacle = attendance_->leaver_of_job();
    }
    // The member may only have followed a rank outside this group.
    const auto first = obstacle ? job.first_loss() : std::nullopt;
    if (first && !contains(charter_.party.ranks, first->ranks[0]) &&
        !contains(obstacle->ranks, first->ranks[0])) {
      obstacle->message += "\n  Before that, " + first->message;
      obstacle->ranks.insert(std::ranges::upper_bound(obstacle->ranks, first->ranks[0]),
                             first->ranks[0]);
    }
    return obstacle;
  }

  // A store that hangs explains more than the ranks that wait for it. The rank that holds it up
  // need not be a member.
  void blame_store(Seconds silence) const {
    if (!charter_.job) {
      return;
    }
    const Job& job = *charter_.job;
    const std::vector<int> world = job.world();
    const auto fates = job.board().fates();
    const bool is_file = charter_.store->is_file();
    for (int rank = 0; rank < std::ssize(world); ++rank) {
      const auto found = fates.find(world[rank]);
      if (found == fates.end()) {
        continue;
      }
      const Fate& fate = found->second.news;
      const auto blame = [&](const char* remark) {
        Failure loss = job.loss(world[rank], rank, fate, true);
        loss.message = meeting_.failure({}, loss.message + remark).message;
        return Error(loss);
      };
      const bool is_silent = fate.kind == Fate::Kind::Silent;
      const Seconds peer_timeout = job.settings().peer_timeout;
      if (is_file) {
        if (is_silent && silence > peer_timeout / 2) {
          throw blame(", and may hold the lock of the store's file");
        }
      } else if (rank == 0 && is_silent) {
        throw blame(", and so has the store");
      } else if (rank == 0 && silence > peer_timeout) {  // no monitor watches one that has left
        throw blame("\n  The store, which it usually hosts, does not answer.");
      } else if (starts_job_ && is_silent && silence > peer_timeout / 2) {
        // A rank that still waits for the store has no links yet, and only seems silent.
        throw Error(meeting_.failure(
            {0}, "the store does not answer (rank 0 or its launcher usually hosts it)"));
      }
    }
  }

  // Some members may have their group already.
  void abandon(const Failure& failure) {
    if (rendezvous_) {
      rendezvous_->abandon(failure);
    }
    if (rendezvous_ && attendance_) {
      attendance_->depart({0, true, failure});
    }
  }

  Charter charter_;
  const bool starts_job_ = !charter_.job;
  const Surroundings& surroundings_;
  Meeting meeting_;
  const Group::CallCount calls_ = std::make_shared<std::atomic<std::uint64_t>>(0);
  std::unique_ptr<Rendezvous> rendezvous_;
  std::unique_ptr<Attendance> attendance_;
  std::optional<Stopwatch> since_obstacle_;
};

}  // namespace

std::shared_ptr<Group> found_group(Charter charter, const Surroundings& surroundings) {
  if (charter.party.size() > 1) {
    return Founding(std::move(charter), surroundings).run();
  }
  if (charter.is_world) {
    introduce_process(charter, charter.job ? charter.job->settings() : read_settings(),
                      random_word(), surroundings);
  }
  Route route;
  route.wide = {"local", surroundings.make_local_engine()};
  return std::make_shared<Group>(std::move(charter.party), std::move(route), nullptr,
                                 std::make_shared<std::atomic<std::uint64_t>>(0));
}

}  // namespace ucc_safe
