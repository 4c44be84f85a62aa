#include "bootstrap/job.h"

#include <unistd.h>

#include <numeric>

#include "common/codec.h"
#include "common/doorbell.h"
#include "common/mismatch.h"

namespace ucc_safe {
namespace {

struct Introduction {
  Member member;
  Key token;  // the first member's becomes the job's
  double peer_timeout = 0;
  std::string shared_settings;
  std::vector<DeviceEngine> device_engines;

  void fields(auto& io) { io(member, token, peer_timeout, shared_settings, device_engines); }
};

int index_of(const std::vector<int>& members, int member) {
  return static_cast<int>(std::ranges::find(members, member) - members.begin());
}

void compare_settings(const std::vector<Introduction>& all, const Meeting& meeting) {
  std::vector<Stance> stances;
  stances.reserve(all.size());
  for (std::size_t member = 0; member < all.size(); ++member) {
    stances.push_back({meeting.party().ranks[member], all[member].shared_settings});
  }
  if (std::ranges::any_of(stances, [&](const Stance& s) { return s.text != stances[0].text; })) {
    throw Error(disagreement(Failure::Kind::Bootstrap,
                             meeting.failure({}, "ranks disagree on their settings").message,
                             stances));
  }
}

}  // namespace

std::string Job::Application::payload() const {
  std::vector<std::string> shared;
  for (const Settings::Row& row : settings_.rows) {
    if (row.must_match) {
      shared.push_back(row.name + "=" + row.value);
    }
  }
  return encode(Introduction{{this_host(), getpid(), listener_.port(), settings_.interface},
                             {random_word(), random_word()},
                             settings_.peer_timeout.count(),
                             join(shared, " "),
                             device_engines_});
}

Job::Job(Application application, Rendezvous& rendezvous,
         std::function<std::string()> python_stacks)
    : settings_(std::move(application.settings_)),
      id_(rendezvous.nonce()),
      self_(rendezvous.party().rank),
      world_(rendezvous.party().size()) {
  std::iota(world_.begin(), world_.end(), 0);
  std::vector<Introduction> all;
  Monitor::Timing timing{settings_.peer_timeout, kForever};
  for (const std::string& payload : rendezvous.first_payloads()) {
    all.push_back(decode<Introduction>(payload));
    members_.push_back(all.back().member);
    device_engines_.push_back(all.back().device_engines);
    timing.shortest_peer_timeout =
        std::min(timing.shortest_peer_timeout, Seconds(all.back().peer_timeout));
  }
  compare_settings(all, rendezvous.meeting());

  const Credentials credentials{all[0].token, self_, rendezvous.party().size()};
  board_ = std::make_unique<Board>(
      std::move(application.listener_), credentials, timing,
      Board::Hooks{[] { Doorbell::own().ring(); }, std::move(python_stacks)});
  interfaces_ = choose_network(rendezvous, credentials, members_);
  log(Level::Info, cat("using interface ", interface().name, " (", interface().address, ")"));

  std::vector<Endpoint> endpoints;
  endpoints.reserve(members_.size());
  for (std::size_t member = 0; member < members_.size(); ++member) {
    endpoints.push_back({interfaces_[member].address, members_[member].port});
  }
  board_->monitor().connect(std::move(endpoints));
}

std::vector<int> Job::world() const {
  const std::scoped_lock lock(mutex_);
  return world_;
}

void Job::set_world(std::vector<int> members) {
  const std::scoped_lock lock(mutex_);
  world_ = std::move(members);
}

std::string Job::name(int member, int global_rank) const {
  return cat("rank ", global_rank, " (", members_[member].host.name, ", pid ", members_[member].pid,
             ")");
}

Failure Job::loss(int member, int global_rank, const Fate& fate, bool first) const {
  std::string what;
  if (fate.kind == Fate::Kind::Failed) {
    what = cat(first ? "failed first with\n" : "failed with\n", indent(fate.words, 2));
  } else if (member == self_) {
    what = "is this process, which the others have given up and excluded";
    what += fate.kind == Fate::Kind::Silent ? cat(" after ", fate.words, " of silence") : "";
  } else if (fate.kind == Fate::Kind::Silent) {
    what = cat("has been silent for ", fate.words, " (frozen, or cut off)");
  } else if (fate.kind == Fate::Kind::Died) {
    what = "died without a word (killed, or out of memory)";
  } else {
    return farewell(member, global_rank);
  }
  return {Failure::Kind::Peer, {global_rank}, cat(name(member, global_rank), " ", what)};
}

// What it said as it left the default group is the reason.
Failure Job::farewell(int member, int global_rank) const {
  Failure failure{
      Failure::Kind::Peer, {global_rank}, cat(name(member, global_rank), " left the job")};
  const auto departures = board_->departures(world_group_);
  const auto found = departures.find(member);
  if (found == departures.end()) {
    return failure;
  }
  const Failure& reason = found->second.news.failure;
  if (!found->second.news.failed) {
    failure.message += reason.message;
  } else if (reason.kind != Failure::Kind::Peer || !first_loss()) {  // a loss speaks for itself
    failure = {
        reason.kind, reason.ranks,
        cat(failure.message, " after the default group failed:\n", indent(reason.message, 2))};
  }
  return failure;
}

std::optional<Failure> Job::first_loss() const { return earliest(false); }

std::optional<Failure> Job::earliest(bool of_leavers) const {
  const std::vector<int> members = world();
  auto fates = board_->fates();
  std::erase_if(fates, [&](const auto& entry) {
    return !contains(members, entry.first) ||
           (entry.second.news.kind == Fate::Kind::Left) != of_leavers;
  });
  if (fates.empty()) {
    return std::nullopt;
  }
  const auto& [member, fate] =
      *std::ranges::min_element(fates, {}, [](const auto& entry) { return entry.second.order; });
  return loss(member, index_of(members, member), fate.news, true);
}

Failure Job::begin_shrink() const {
  const int rank = index_of(world(), self_);
  const std::optional<Failure> lost = first_loss();
  Failure cause =
      (lost ? lost : earliest(true))
          .value_or(Failure{Failure::Kind::Aborted,
                            {rank},
                            cat("rank ", rank, " aborted the group, to shrink the job")});
  board_->announce_shrink(world_group_, cause);
  return cause;
}

void Job::remember(const std::string& engine, Refusal refusal) {
  const std::scoped_lock lock(mutex_);
  refusals_[engine] = std::move(refusal);
}

std::optional<std::string> Job::recall(const std::string& engine,
                                       const std::vector<int>& members) const {
  const std::scoped_lock lock(mutex_);
  const auto found = refusals_.find(engine);
  if (found != refusals_.end() &&
      std::ranges::find_first_of(members, found->second.members) != members.end()) {
    return found->second.reason;
  }
  return std::nullopt;
}

bool Job::is_news(const std::string& warning) {
  const std::scoped_lock lock(mutex_);
  if (contains(warnings_, warning)) {
    return false;
  }
  warnings_.push_back(warning);
  return true;
}

}  // namespace ucc_safe
