#include "runtime/group_membership.h"

namespace ucc_safe {
namespace {

template <typename Value>
const Value* find_in(const std::map<int, Value>& map, int key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

// To those who have the group, a member that failed to make it is a lost peer.
std::optional<Failure> after_start(std::optional<Failure> failure) {
  if (failure && failure->kind == Failure::Kind::Bootstrap) {
    failure->kind = Failure::Kind::Peer;
  }
  return failure;
}

}  // namespace

Attendance::Attendance(std::shared_ptr<Job> job, GroupId group, Party party,
                       std::vector<int> members, Board::CallCount calls)
    : job_(std::move(job)), group_(group), party_(std::move(party)), members_(std::move(members)) {
  job_->board().follow(group_, std::move(calls));
}

Attendance::~Attendance() { job_->board().forget(group_); }

const std::vector<Attendance::Absence>& Attendance::absences() {
  const Board& board = job_->board();
  if (const std::uint64_t edition = board.edition(); std::exchange(edition_, edition) == edition) {
    return absences_;
  }
  const auto fates = board.fates();
  const auto departures = board.departures(group_);
  // Losses from before the last shrink are no part of this story.
  std::uint64_t first_loss = UINT64_MAX;
  for (const int member : job_->world()) {
    if (const auto* fate = find_in(fates, member);
        fate != nullptr && fate->news.kind != Fate::Kind::Left) {
      first_loss = std::min(first_loss, fate->order);
    }
  }
  absences_.clear();
  for (int rank = 0; rank < party_.size(); ++rank) {
    const auto* fate = find_in(fates, members_[rank]);
    const auto* departure = find_in(departures, members_[rank]);
    if (fate != nullptr || departure != nullptr) {
      absences_.push_back(
          assess(rank, fate, departure, fate != nullptr && fate->order == first_loss));
    }
  }
  std::ranges::sort(absences_, {},
                    [](const Absence& one) { return std::pair(!one.is_root_cause, one.order); });
  return absences_;
}

Attendance::Absence Attendance::assess(int rank, const Board::Dated<Fate>* fate,
                                       const Board::Dated<Departure>* departure, bool first) const {
  Absence absence;
  absence.rank = rank;
  const Fate::Kind end = fate != nullptr ? fate->news.kind : Fate::Kind::Present;
  if (fate != nullptr) {
    absence.kind = end == Fate::Kind::Left                          ? Absence::Kind::Left
                   : end == Fate::Kind::Died && rank != party_.rank ? Absence::Kind::Died
                                                                    : Absence::Kind::Broken;
    absence.order = fate->order;
    absence.cause = job_->loss(members_[rank], party_.ranks[rank], fate->news, first);
    absence.is_root_cause = end != Fate::Kind::Left || absence.cause.kind != Failure::Kind::Peer;
  }
  if (departure == nullptr || (end == Fate::Kind::Failed && fate->order < departure->order)) {
    return absence;
  }
  // What became of a rank after it left matters only if it explains why it left.
  const Departure& notice = departure->news;
  absence.order = departure->order;
  absence.calls = notice.calls;
  if (notice.failed) {
    absence.kind = Absence::Kind::Broken;
    absence.is_root_cause = true;
    absence.cause = notice.failure;
  } else {
    absence.kind = Absence::Kind::Left;
    absence.is_root_cause = end == Fate::Kind::Failed || !notice.failure.message.empty();
    if (end != Fate::Kind::Failed) {
      absence.cause = {
          Failure::Kind::Peer,
          {party_.ranks[rank]},
          cat(name(rank), " left the group after call ", notice.calls, notice.failure.message)};
    }
  }
  return absence;
}

std::optional<Failure> Attendance::blame(const std::function<bool(const Absence&)>& matters) {
  std::optional<Failure> failure;
  const Absence* first = nullptr;
  std::vector<int> others;
  for (const Absence& absence : absences()) {
    if (first == nullptr && matters(absence)) {
      first = &absence;
      failure = absence.cause;
    } else if (first != nullptr && matters(absence) && absence.kind == first->kind &&
               absence.kind != Absence::Kind::Broken &&
               absence.is_root_cause == first->is_root_cause &&
               !contains(first->cause.ranks, party_.ranks[absence.rank])) {
      others.push_back(party_.ranks[absence.rank]);
    }
  }
  if (failure && failure->kind == Failure::Kind::Peer && !others.empty()) {
    failure->message += cat("\n  So did ", name_ranks(others), ".");
    failure->ranks.insert(failure->ranks.end(), others.begin(), others.end());
    std::ranges::sort(failure->ranks);
  }
  return failure;
}

bool Attendance::is_absent(int rank) {
  return std::ranges::count(absences(), rank, &Absence::rank) > 0;
}

bool Attendance::all_others_left() {
  return std::ranges::count(absences(), Absence::Kind::Left, &Absence::kind) + 1 >= party_.size();
}

std::optional<Failure> Attendance::first_loss() {
  return after_start(
      blame([](const Absence& absence) { return absence.kind != Absence::Kind::Left; }));
}

std::optional<Failure> Attendance::first_absence() {
  return after_start(blame([](const Absence&) { return true; }));
}

std::optional<Failure> Attendance::obstacle(const Call& call) {
  if (absences().empty()) {
    return std::nullopt;
  }
  const bool nobody_remains = all_others_left();
  return after_start(blame([&](const Absence& absence) {
    const bool left = absence.kind == Absence::Kind::Left;
    if (!call.is_message()) {
      return !left || absence.calls < call.number();
    }
    if (call.envelope.peer == Call::kAnyPeer) {
      return !left || nobody_remains;
    }
    return absence.rank == call.envelope.peer || absence.kind == Absence::Kind::Broken;
  }));
}

std::optional<Failure> Attendance::obstacle_to_start() {
  // One that has the group, and has left it again, has done its part.
  const auto departures = job_->board().departures(group_);
  return blame([&](const Absence& absence) {
    return absence.kind != Absence::Kind::Left || !departures.contains(members_[absence.rank]);
  });
}

std::optional<Failure> Attendance::leaver_of_job() const {
  const auto from_world = job_->board().departures(job_->world_group());
  const auto from_here = job_->board().departures(group_);
  std::map<std::uint64_t, int> leavers;  // by order
  for (int rank = 0; rank < party_.size(); ++rank) {
    const auto* departure = find_in(from_world, members_[rank]);
    if (departure != nullptr && departure->news.closed && !from_here.contains(members_[rank])) {
      leavers[departure->order] = rank;
    }
  }
  if (leavers.empty()) {
    return std::nullopt;
  }
  const int first = leavers.begin()->second;
  return job_->loss(members_[first], party_.ranks[first], {Fate::Kind::Left, ""}, false);
}

}  // namespace ucc_safe
