#include "common/settings.h"

#include <cmath>
#include <stdexcept>

#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kLongestValue = 4000;
constexpr const char* kEngines = "shm,nccl,xccl,ucc,gloo";

// what() describes the valid values.
struct BadValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Parsers rewrite `text` to its canonical spelling, which ranks then compare.

std::vector<std::string> parse_engines(std::string& text) {
  const std::vector<std::string> known = split_list(kEngines);
  std::ranges::replace(text, ' ', ',');
  std::vector<std::string> engines;
  for (const std::string& name : split_list(lower(text))) {
    if (!contains(engines, name)) {
      engines.push_back(name);
    }
  }
  const auto is_known = [&](const std::string& name) { return contains(known, name); };
  if (engines.empty() || !std::ranges::all_of(engines, is_known)) {
    throw BadValue("a comma-separated list of " + join(known, ", "));
  }
  text = join(engines, ",");
  return engines;
}

bool parse_switch(std::string& text, const std::string& other_values = "") {
  const bool on = contains(split_list("1,true,yes,on,y"), lower(text));
  if (!on && !contains(split_list("0,false,no,off,n"), lower(text))) {
    throw BadValue(other_values + "1, true, yes, on, or 0, false, no, off");
  }
  text = on ? "1" : "0";
  return on;
}

Seconds parse_seconds(const std::string& text) {
  double seconds = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, seconds);
  const std::string unit = lower(trim({stop, end}));
  if (error != std::errc() || !(unit.empty() || unit == "s") || std::isnan(seconds) ||
      seconds < 0) {
    throw BadValue("a number of seconds, such as 60 or 2.5, or 0 for never");
  }
  return seconds == 0 ? kForever : Seconds(seconds);
}

Level parse_level(std::string& text) {
  const std::vector<std::string> names = split_list("error,warning,info,debug");
  text = lower(text) == "warn" ? "warning" : lower(text);
  if (!contains(names, text)) {
    throw BadValue("one of " + join(names, ", "));
  }
  return static_cast<Level>(index_of(names, text));
}

std::vector<Subnet> parse_subnets(std::string& text) {
  std::ranges::replace(text, ' ', ',');
  std::vector<Subnet> subnets;
  for (const std::string& part : split_list(text)) {
    const auto subnet = Subnet::parse(part);
    if (!subnet) {
      throw BadValue("a comma-separated list of addresses and subnets, such as 10.1.0.0/16");
    }
    subnets.push_back(*subnet);
  }
  text = join(split_list(text), ",");
  return subnets;
}

bool parse_nonfinite(std::string& text) {
  text = lower(text);
  if (text != "off" && text != "raise") {
    throw BadValue("off or raise");
  }
  return text == "raise";
}

struct Definition {
  const char* name;
  const char* fallback;
  bool must_match;
  void (*parse)(Settings&, std::string&);
};

constexpr auto kDefinitions = std::to_array<Definition>({
    {"UCC_SAFE_ENGINES", kEngines, true,
     [](Settings& s, std::string& text) { s.engines = parse_engines(text); }},
    {"UCC_SAFE_CHECKS", "1", true,
     [](Settings& s, std::string& text) { s.checks = parse_switch(text); }},
    {"UCC_SAFE_UCC_REDUCTIONS", "0", true,
     [](Settings& s, std::string& text) {
       text = lower(text);
       s.sharp = text == "sharp";
       s.ucc_reductions = s.sharp || parse_switch(text, "sharp, ");
     }},
    {"UCC_SAFE_KEEP_GPU", "0", true,
     [](Settings& s, std::string& text) { s.keep_gpu = parse_switch(text); }},
    {"UCC_SAFE_NONFINITE", "off", true,
     [](Settings& s, std::string& text) { s.refuses_nonfinite = parse_nonfinite(text); }},
    {"UCC_SAFE_TIMEOUT", "", false,
     [](Settings& s, std::string& text) { s.timeout = parse_seconds(text.empty() ? "0" : text); }},
    {"UCC_SAFE_PEER_TIMEOUT", "60", false,
     [](Settings& s, std::string& text) { s.peer_timeout = parse_seconds(text); }},
    {"UCC_SAFE_STALL_WARNING", "120", false,
     [](Settings& s, std::string& text) { s.stall_warning = parse_seconds(text); }},
    {"UCC_SAFE_INTERFACE", "", false, [](Settings& s, std::string& text) { s.interface = text; }},
    {"UCC_SAFE_REPLACE", "", false, [](Settings&, std::string&) {}},  // Python reads it
    {"UCC_SAFE_ADMIT", "", false,
     [](Settings& s, std::string& text) { s.admitted = parse_subnets(text); }},
    {"UCC_SAFE_REPORT_DIR", "", false, [](Settings& s, std::string& text) { s.report_dir = text; }},
    {"UCC_SAFE_CRASH_HANDLERS", "1", false,
     [](Settings& s, std::string& text) { s.crash_handlers = parse_switch(text); }},
    {"UCC_SAFE_LOG", "warning", false,
     [](Settings& s, std::string& text) { s.log_level = parse_level(text); }},
});

}  // namespace

Settings parse_settings(const std::function<std::string(const char*)>& lookup) {
  Settings settings;
  for (const Definition& definition : kDefinitions) {
    const std::string given = trim(lookup(definition.name));
    std::string text = given.empty() ? definition.fallback : given;
    try {
      if (text.size() > kLongestValue) {
        throw BadValue(cat("at most ", kLongestValue, " characters"));
      }
      definition.parse(settings, text);
    } catch (const BadValue& expected) {
      std::string shown = printable(clip(given, 80));
      // Python reads the message as UTF-8.
      std::ranges::replace_if(shown, [](unsigned char byte) { return byte >= 0x80; }, '?');
      throw std::invalid_argument(
          cat(definition.name, " is \"", shown, "\", but must be ", expected.what()));
    }
    settings.rows.push_back({definition.name, text, definition.fallback, definition.must_match});
  }
  return settings;
}

Settings read_settings() { return parse_settings(environment); }

}  // namespace ucc_safe
