#include "core/founding.h"

#include <numeric>

#include "base/codec.h"
#include "monitor/report.h"

namespace ucc_safe {
namespace {

// Lets the error that a departing rank left in the store arrive before its departure is blamed.
constexpr Seconds kGrace = 200ms;
constexpr Seconds kStoreAnswerTime = 300ms;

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
        meeting_(charter_.store, charter_.party, charter_.timeout, [this] { watch(); }) {}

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
      const Failure failure =
          meeting_.failure({self}, cat("it failed on rank ", self, ": ", error.what()));
      abandon(failure);
      throw Error(failure);
    }
  }

 private:
  std::shared_ptr<Group> found() {
    if (charter_.job) {
      meeting_.set_store_watch([this] { blame_silent_store_host(); });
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
    // With its links up, this rank cannot leave or die unnoticed.
    meeting_.wait_until([&] { return job.board().monitor().connected(); }, 10s);

    Vote vote(*rendezvous_);
    const EngineSetup setup{vote, meeting_,        charter_.party, rendezvous_->nonce(),
                            job,  charter_.members};
    Route route =
        choose_route(surroundings_.candidates(job.settings()), setup, job, charter_.is_world);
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

  void watch() {
    surroundings_.watch();
    auto obstacle = attendance_ ? find_obstacle() : std::nullopt;
    if (obstacle && !since_obstacle_) {
      since_obstacle_.emplace();
    } else if (obstacle && since_obstacle_->elapsed() > kGrace) {
      blame_hung_store(*obstacle);
      obstacle->message = meeting_.failure({}, obstacle->message).message;
      throw Error(*obstacle);
    }
  }

  std::optional<Failure> find_obstacle() const {
    const Job& job = *charter_.job;
    auto obstacle = attendance_->obstacle_to_start();
    if (!obstacle) {
      return charter_.is_world ? std::nullopt : job.board().shrink_of(job.world_group());
    }
    // The member may only have followed a rank outside this group.
    if (const auto first = job.first_loss();
        first && !contains(charter_.party.ranks, first->ranks[0])) {
      obstacle->message += "\n  Before that, " + first->message;
      obstacle->ranks.insert(std::ranges::upper_bound(obstacle->ranks, first->ranks[0]),
                             first->ranks[0]);
    }
    return obstacle;
  }

  // In a new job, a rank that still waits for the store has no links, and so seems silent.
  void blame_hung_store(Failure& obstacle) const {
    const auto is_silent = [](const auto& entry) {
      return entry.second.news.kind == Fate::Kind::Silent;
    };
    if (!starts_job_ || contains(obstacle.ranks, 0) ||
        std::ranges::none_of(charter_.job->board().fates(), is_silent)) {
      return;
    }
    Stopwatch waited;
    try {
      run_errand([store = charter_.store] { store->peek("ping"); },
                 [&] {
                   if (waited.elapsed() > kStoreAnswerTime) {
                     throw std::runtime_error("no answer");
                   }
                 });
    } catch (const std::exception&) {
      if (waited.elapsed() > kStoreAnswerTime) {
        obstacle = {Failure::Kind::Bootstrap,
                    {0},
                    "the store does not answer (rank 0 or its launcher usually hosts it)\n"
                    "  Perhaps for that reason, " +
                        obstacle.message};
      }
    }
  }

  // It need not be a member of this group.
  void blame_silent_store_host() const {
    const Job& job = *charter_.job;
    const int host = job.world().front();
    const auto fates = job.board().fates();
    if (const auto fate = fates.find(host);
        fate != fates.end() && fate->second.news.kind == Fate::Kind::Silent) {
      Failure loss = job.loss(host, 0, fate->second.news, true);
      loss.message = meeting_.failure({}, loss.message + ", and so has the store").message;
      throw Error(loss);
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
