// What this process knows about the other members of its job, and what it tells them.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/error.h"
#include "membership/failure_detector.h"

namespace ucc_safe {

using GroupId = std::uint64_t;

// A member's notice that it has left one group.
struct Departure {
  std::uint64_t calls = 0;  // the collectives that it finished there
  bool failed = false;
  Failure failure;      // why it failed; of a clean departure, at most a remark in the message
  bool closed = false;  // it has destroyed the group; after a failure, a second notice says so

  void fields(auto& io) { io(calls, failed, failure, closed); }
};

// A member's answer to "where are you?".
struct Position {
  std::uint64_t calls = 0;  // the collectives that it has made on the group
  std::string last_call;
  std::string stack;  // only if it is the one that others wait for

  void fields(auto& io) { io(calls, last_call, stack); }
};

// Asks for the positions that explain why one call is stuck.
struct Question {
  static constexpr int kEveryone = -1;

  std::uint64_t call = 0;  // a collective's number
  int member = kEveryone;  // or the other end of a message

  void fields(auto& io) { io(call, member); }
  bool operator==(const Question&) const = default;
};

// Where the store of a shrunken job is.
struct Proposal {
  std::uint64_t attempt = 0;  // a digest of the survivors, and of how often they have shrunk
  std::uint16_t port = 0;

  void fields(auto& io) { io(attempt, port); }
};

// Owns the job's monitor. Ranks here are members: numbers in the job's first default group. Any
// thread may call.
class Board : private Monitor::Observer {
 public:
  // `order` tells which news came first.
  template <typename News>
  struct Dated {
    News news;
    std::uint64_t order = 0;
  };

  struct Hooks {
    std::function<void()> on_news;               // must not block
    std::function<std::string()> python_stacks;  // may block for a moment
  };

  using CallCount = std::shared_ptr<const std::atomic<std::uint64_t>>;

  Board(Listener listener, const Credentials& credentials, Monitor::Timing timing, Hooks hooks);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  virtual ~Board();

  Monitor& monitor() { return *monitor_; }

  // Changes whenever a fate or a departure arrives.
  std::uint64_t edition() const { return edition_.load(std::memory_order_acquire); }
  std::map<int, Dated<Fate>> fates() const;

  // Notices about a group count between these two calls.
  void follow(GroupId group, CallCount calls);
  void forget(GroupId group);

  void depart(GroupId group, const Departure& departure);
  std::map<int, Dated<Departure>> departures(GroupId group) const;

  void ask(GroupId group, const Question& question);
  std::map<int, Position> positions(GroupId group, const Question& question) const;

  // Tells those who are busy making a subgroup of `world` that they wait in vain.
  void announce_shrink(GroupId world, const Failure& cause);
  std::optional<Failure> shrink_of(GroupId world) const;

  void propose(const Proposal& proposal);
  std::optional<Proposal> proposal_of(int member) const;

 private:
  struct Inquiry {
    Question question;
    Clock::time_point asked;
    std::map<int, Position> positions;
  };

  struct Page {
    CallCount calls;
    std::map<int, Dated<Departure>> departures;
    std::deque<Inquiry> inquiries;  // the last few
  };

  // Lets answers be written on threads that may outlive the board.
  struct Mouthpiece {
    std::mutex mutex;
    Monitor* monitor = nullptr;
  };

  void on_fate(int member, const Fate& fate) override;
  void on_notice(int writer, std::string_view body) override;
  // Needs mutex_. Returns false if that question was asked a moment ago.
  bool open_inquiry(GroupId group, Page& page, const Question& question);
  void answer(GroupId group, const Page& page, const Question& question);

  const int self_;
  const Hooks hooks_;
  std::atomic<std::uint64_t> edition_{0};

  mutable std::mutex mutex_;
  std::map<int, Dated<Fate>> fates_;
  std::map<GroupId, Page> pages_;
  std::map<int, Proposal> proposals_;
  std::map<GroupId, Failure> shrinks_;

  const std::shared_ptr<Mouthpiece> mouthpiece_ = std::make_shared<Mouthpiece>();
  std::unique_ptr<Monitor> monitor_;
};

}  // namespace ucc_safe
