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
  using TensorArgs = std::pair<std::string, std::vector<int>>;
  std::vector<TensorArgs> sides(by_text.begin(), by_text.end());
  std::ranges::sort(sides, {}, [](const TensorArgs& side) {
    return std::pair(side.second.size(), side.second.front());
  });
  const bool has_largest =
      sides.size() > 1 && sides.back().second.size() > sides[sides.size() - 2].second.size();

  Failure failure{kind, {}, headline};
  std::vector<std::string> labels;
  std::size_t width = 0;
  for (const TensorArgs& side : sides) {
    if (has_largest && &side == &sides.back()) {
      labels.push_back(cat("the other ", side.second.size(), ":"));
    } else {
      labels.push_back(name_ranks(side.second) + ":");
      failure.ranks.insert(failure.ranks.end(), side.second.begin(), side.second.end());
    }
    width = std::max(width, std::min<std::size_t>(labels.back().size(), 32));
  }
  for (std::size_t i = 0; i < sides.size(); ++i) {
    labels[i].resize(std::max(width, labels[i].size()), ' ');
    failure.message += cat("\n  ", labels[i], " ", sides[i].first);
  }
  std::ranges::sort(failure.ranks);
  return failure;
}

}  // namespace ucc_safe
