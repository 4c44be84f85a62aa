// Algorithms on ranges that the standard library lacks in C++20.
#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <optional>
#include <vector>

namespace ucc_safe {

bool contains(const auto& range, const auto& value) {
  return std::ranges::find(range, value) != std::ranges::end(range);
}

// The size of the range if it lacks the value.
int index_of(const auto& range, const auto& value) {
  return static_cast<int>(std::ranges::find(range, value) - std::ranges::begin(range));
}

template <typename Projection = std::identity>
bool all_equal(const auto& range, Projection projection = {}) {
  return std::ranges::adjacent_find(range, std::not_equal_to(), projection) == range.end();
}

auto transformed(const auto& range, auto function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *range.begin()))>> results;
  results.reserve(range.size());
  std::ranges::transform(range, std::back_inserter(results), function);
  return results;
}

template <typename Range>
auto filtered(const Range& range, auto predicate) {
  std::vector<std::ranges::range_value_t<Range>> kept;
  std::ranges::copy_if(range, std::back_inserter(kept), predicate);
  return kept;
}

auto pick(const auto& values, const auto& indices) {
  return transformed(indices, [&](int index) { return values[index]; });
}

inline std::vector<int> sorted_unique(std::vector<int> values) {
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
  return values;
}

// 0, 1, ..., size - 1
inline std::vector<int> indices(std::size_t size) {
  std::vector<int> all(size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

template <typename Map>
std::optional<typename Map::mapped_type> value_at(const Map& map, const auto& key) {
  const auto found = map.find(key);
  return found == map.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace ucc_safe
