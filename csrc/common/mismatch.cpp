#include "common/mismatch.h"

#include <map>

#include "common/text.h"

namespace ucc_safe {

Failure describe_mismatch(Failure::Kind kind, const std::string& headline,
                          const std::vector<RankValue>& rank_values) {
  std::map<std::string, std::vector<int>> by_text;
  for (const RankValue& rank_value : rank_values) {
    by_text[rank_value.text].push_back(rank_value.rank);
  }
  using RankSet = std::pair<std::string, std::vector<int>>;
  std::vector<RankSet> sets(by_text.begin(), by_text.end());
  std::ranges::sort(sets, {}, [](const RankSet& set) {
    return std::pair(set.second.size(), set.second.front());
  });
  const bool has_largest =
      sets.size() > 1 && sets.back().second.size() > sets[sets.size() - 2].second.size();

  Failure failure{kind, {}, headline};
  std::vector<std::string> labels;
  std::size_t width = 0;
  for (const RankSet& set : sets) {
    if (has_largest && &set == &sets.back()) {
      labels.push_back(cat("the other ", set.second.size(), ":"));
    } else {
      labels.push_back(name_ranks(set.second) + ":");
      failure.ranks.insert(failure.ranks.end(), set.second.begin(), set.second.end());
    }
    width = std::max(width, std::min<std::size_t>(labels.back().size(), 32));
  }
  for (std::size_t i = 0; i < sets.size(); ++i) {
    labels[i].resize(std::max(width, labels[i].size()), ' ');
    failure.message += cat("\n  ", labels[i], " ", sets[i].first);
  }
  std::ranges::sort(failure.ranks);
  return failure;
}

}  // namespace ucc_safe
