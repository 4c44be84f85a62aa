#include "runtime/pace.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kWindows = 6;
constexpr std::uint64_t kFewestCallsInWindow = 8;
constexpr double kLateShare = 0.1;
constexpr Seconds kLatePerCall = 50us;  // less is the noise of a loop that does nothing but call
constexpr float kMostRateRatio = 3;     // ranks whose rates differ more are not in step

template <typename Value>
Value lower_median(std::vector<Value> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

}  // namespace

std::optional<Lateness> find_lateness(const WaitShares& own, const std::vector<WaitShares>& peers,
                                      bool was_late) {
  std::optional<Lateness> lateness;
  for (std::size_t series = 0; series < own.size(); ++series) {
    const float rate = own[series].calls_per_second;
    std::vector<float> least;
    std::vector<float> typical;
    for (const WaitShares& shares : peers) {
      const WaitShare peer = series < shares.size() ? shares[series] : WaitShare();
      if (peer.calls_per_second < rate * kMostRateRatio &&
          rate < peer.calls_per_second * kMostRateRatio) {
        least.push_back(peer.least);
        typical.push_back(peer.typical);
      }
    }
    if (2 * least.size() < peers.size() || least.empty()) {
      continue;
    }
    const double share = lower_median(typical) - own[series].typical;
    const double certain_share = was_late ? 2 * share : lower_median(least) - own[series].most;
    if (certain_share >= std::max(kLateShare, kLatePerCall.count() * rate)) {
      return Lateness{share, share / rate};
    }
    lateness.emplace();
  }
  return lateness;
}

void Pace::add_call(std::uint64_t bytes, std::optional<Clock::time_point> awaited, Seconds worked) {
  const auto now = Clock::now();
  const std::scoped_lock lock(mutex_);
  totals_ = {totals_.calls + 1, totals_.bytes + bytes, now};
  if (awaited) {  // waits that overlap count once
    waited_ += std::max<Seconds>(now - std::max(*awaited, last_wait_end_) - worked, 0s);
    last_wait_end_ = now;
  }
  for (auto& [window, marks] : series_) {
    if (now - marks.back().time >= window &&
        totals_.calls - marks.back().calls >= kFewestCallsInWindow) {
      marks.push_back({now, totals_.calls, waited_});
      if (marks.size() > kWindows + 1) {
        marks.pop_front();
      }
    }
  }
}

void Pace::add_wait(Seconds waited) {
  const std::scoped_lock lock(mutex_);
  waited_ += waited;
}

Pace::Totals Pace::totals() const {
  const std::scoped_lock lock(mutex_);
  return totals_;
}

WaitShares Pace::shares() const {
  WaitShares all;
  const std::scoped_lock lock(mutex_);
  for (const auto& [window, marks] : series_) {
    WaitShare& share = all.emplace_back();
    const Seconds span = marks.back().time - marks.front().time;
    if (marks.size() <= kWindows || Clock::now() - marks.back().time > span / 2) {
      continue;  // too few windows, or too long ago
    }
    std::vector<float> shares;
    std::vector<float> rates;
    for (std::size_t i = 1; i < marks.size(); ++i) {
      const Seconds length = marks[i].time - marks[i - 1].time;
      shares.push_back(std::min(1.0, (marks[i].waited - marks[i - 1].waited) / length));
      rates.push_back((marks[i].calls - marks[i - 1].calls) / length.count());
    }
    std::ranges::sort(shares);
    share = {shares[1], shares[kWindows - 2], lower_median(shares), lower_median(rates)};
  }
  return all;
}

}  // namespace ucc_safe
