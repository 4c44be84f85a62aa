#include "membership/membership_view.h"

#include "common/call_log.h"
#include "common/codec.h"
#include "common/log.h"

namespace ucc_safe {
namespace {

// Many ranks ask the same at about the same time, and one round of answers serves them all.
constexpr Seconds kFreshInquiry = 500ms;
constexpr std::size_t kInquiriesKept = 16;
constexpr std::size_t kLongestText = 32 * kKiB;

struct Notice {
  enum class Kind : std::uint8_t { Departure, Question, Answer, Shrink, Proposal, Last = Proposal };

  Kind kind = Kind::Departure;
  GroupId group = 0;
  std::string body;

  void fields(auto& io) { io(kind, group, body); }
};

struct Answer {
  Question question;
  Position position;
  void fields(auto& io) { io(question, position); }
};

template <typename Body>
std::string notice(Notice::Kind kind, GroupId group, const Body& body) {
  return encode(Notice{kind, group, encode(body)});
}

std::string last_call() {
  const auto calls = std::make_unique<History::Snapshot>();
  History::instance().copy_to(*calls);
  return calls->size == 0 ? "" : std::string(describe(calls->entries[calls->size - 1]).view());
}

}  // namespace

Board::Board(Listener listener, const Credentials& credentials, Monitor::Timing timing, Hooks hooks)
    : self_(credentials.member), hooks_(std::move(hooks)) {
  monitor_ = std::make_unique<Monitor>(std::move(listener), credentials, timing,
                                       static_cast<Observer&>(*this));
  mouthpiece_->monitor = monitor_.get();
}

Board::~Board() {
  {
    const std::scoped_lock lock(mouthpiece_->mutex);
    mouthpiece_->monitor = nullptr;
  }
  monitor_.reset();
}

std::map<int, Board::Dated<Fate>> Board::fates() const {
  const std::scoped_lock lock(mutex_);
  return fates_;
}

void Board::follow(GroupId group, CallCount calls) {
  const std::scoped_lock lock(mutex_);
  pages_[group].calls = std::move(calls);
}

void Board::forget(GroupId group) {
  const std::scoped_lock lock(mutex_);
  pages_.erase(group);
}

void Board::depart(GroupId group, const Departure& departure) {
  Departure bounded = departure;
  // Every member repeats a loss, and has heard all of it from the monitor.
  const bool is_echo = departure.failed && departure.failure.kind == Failure::Kind::Peer;
  bounded.failure.message = clip(departure.failure.message, is_echo ? kKiB : kLongestText);
  monitor_->publish(notice(Notice::Kind::Departure, group, bounded));
}

std::map<int, Board::Dated<Departure>> Board::departures(GroupId group) const {
  const std::scoped_lock lock(mutex_);
  const auto page = pages_.find(group);
  return page == pages_.end() ? std::map<int, Dated<Departure>>() : page->second.departures;
}

void Board::ask(GroupId group, const Question& question) {
  const std::scoped_lock lock(mutex_);
  if (open_inquiry(group, pages_.at(group), question)) {
    monitor_->publish(notice(Notice::Kind::Question, group, question));
  }
}

std::map<int, Position> Board::positions(GroupId group, const Question& question) const {
  const std::scoped_lock lock(mutex_);
  const auto& inquiries = pages_.at(group).inquiries;
  const auto found = std::ranges::find(inquiries, question, &Inquiry::question);
  return found == inquiries.end() ? std::map<int, Position>() : found->positions;
}

void Board::announce_shrink(GroupId world, const Failure& cause) {
  if (!shrink_of(world)) {
    monitor_->publish(notice(Notice::Kind::Shrink, world, cause));
  }
}

std::optional<Failure> Board::shrink_of(GroupId world) const {
  const std::scoped_lock lock(mutex_);
  const auto found = shrinks_.find(world);
  return found == shrinks_.end() ? std::nullopt : std::optional(found->second);
}

void Board::propose(const Proposal& proposal) {
  monitor_->publish(notice(Notice::Kind::Proposal, 0, proposal));
}

std::optional<Proposal> Board::proposal_of(int member) const {
  const std::scoped_lock lock(mutex_);
  const auto found = proposals_.find(member);
  return found == proposals_.end() ? std::nullopt : std::optional(found->second);
}

void Board::on_fate(int member, const Fate& fate) {
  {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t order = ++edition_;
    fates_.try_emplace(member, Dated<Fate>{fate, order}).first->second.news = fate;
  }
  hooks_.on_news();
}

void Board::on_notice(int writer, std::string_view body) try {
  const auto heard = decode<Notice>(body);
  const std::scoped_lock lock(mutex_);
  if (heard.kind == Notice::Kind::Proposal) {
    proposals_[writer] = decode<Proposal>(heard.body);
    return;
  }
  if (heard.kind == Notice::Kind::Shrink) {
    shrinks_.try_emplace(heard.group, decode<Failure>(heard.body));
    return;
  }
  const auto found = pages_.find(heard.group);
  if (found == pages_.end()) {
    return;
  }
  Page& page = found->second;
  if (heard.kind == Notice::Kind::Departure) {
    const auto departure = decode<Departure>(heard.body);
    const auto first = page.departures.try_emplace(writer, Dated<Departure>{departure, ++edition_});
    first.first->second.news.closed |= departure.closed;
    hooks_.on_news();
  } else if (heard.kind == Notice::Kind::Question) {
    open_inquiry(heard.group, page, decode<Question>(heard.body));
  } else {
    auto [question, position] = decode<Answer>(heard.body);
    const auto inquiry = std::ranges::find(page.inquiries, question, &Inquiry::question);
    if (inquiry != page.inquiries.end()) {
      inquiry->positions[writer] = std::move(position);
    }
  }
} catch (const std::exception& error) {
  log(Level::Debug, cat("dropped a notice of member ", writer, ": ", error.what()));
}

bool Board::open_inquiry(GroupId group, Page& page, const Question& question) {
  const auto now = Clock::now();
  const auto earlier = std::ranges::find(page.inquiries, question, &Inquiry::question);
  if (earlier == page.inquiries.end()) {
    page.inquiries.push_front({question, now, {}});
    page.inquiries.resize(std::min(page.inquiries.size(), kInquiriesKept));
  } else if (now - earlier->asked < kFreshInquiry) {
    return false;
  } else {
    earlier->asked = now;
    // Those who had not made the call may have moved on since.
    std::erase_if(earlier->positions, [&](const auto& entry) {
      return question.call == 0 || entry.second.calls < question.call;
    });
  }
  if (question.member == Question::kEveryone || question.member == self_) {
    answer(group, page, question);
  }
  return true;
}

void Board::answer(GroupId group, const Page& page, const Question& question) {
  const std::uint64_t calls = *page.calls;
  const bool awaited = question.member == self_ || calls < question.call;
  // The stack may have to wait for the GIL, which the monitor's thread must never do.
  start_thread("ucc_safe:answer", [=, stacks = hooks_.python_stacks, mouthpiece = mouthpiece_] {
    const Position position{calls, last_call(), awaited ? clip(stacks(), kLongestText) : ""};
    const std::scoped_lock lock(mouthpiece->mutex);
    if (mouthpiece->monitor != nullptr) {
      mouthpiece->monitor->publish(notice(Notice::Kind::Answer, group, Answer{question, position}));
    }
  }).detach();
}

}  // namespace ucc_safe
