#include "engines/ucc/context.h"

#include <mutex>

#include "common/process.h"
#include "common/text.h"
#include "engines/ucc/worker_hooks.h"

namespace ucc_safe::ucc {
namespace {

// Creating a context frees and rebuilds a list that the library's contexts share.
struct Creation {
  std::mutex mutex;
};

}  // namespace

// UCC's out-of-band allgather. UCC neither validates its result nor times out, so this callback
// does the waiting and returns only verified bytes. Once the team exists, it fails immediately,
// which skips the barrier in UCC's teardown.
struct Context::OutOfBand {
  OutOfBand(Vote* vote, const Log* log) : vote(vote), log(log) {}

  static ucc_status_t allgather(void* own, void* all, std::size_t size, void* self,
                                void** request) noexcept {
    auto& oob = *static_cast<OutOfBand*>(self);
    if (oob.vote == nullptr || oob.thrown) {
      return UCC_ERR_NO_MESSAGE;
    }
    try {
      oob.log->check();  // context creation succeeds even if its transport failed
      auto* next = static_cast<std::byte*>(all);
      oob.creation.unlock();  // a peer may be waiting for another of our groups
      const auto parts = oob.vote->exchange({static_cast<const char*>(own), size});
      oob.creation.lock();
      for (const std::string& part : parts) {
        if (part.size() != size) {
          throw EngineError("the ranks' UCC libraries are not compatible");
        }
        copy_bytes(std::exchange(next, next + size), bytes_in(part));
      }
    } catch (...) {
      oob.thrown = std::current_exception();
      if (!oob.creation) {
        oob.creation.lock();
      }
      return UCC_ERR_NO_MESSAGE;
    }
    *request = self;
    return UCC_OK;
  }

  static ucc_status_t succeed(void* /*request*/) { return UCC_OK; }

  ucc_oob_coll_t describe() {
    const GroupInfo& group_info = vote->group_info();
    return {allgather,
            succeed,
            succeed,
            this,
            static_cast<std::uint32_t>(group_info.size()),
            static_cast<std::uint32_t>(group_info.rank)};
  }

  Vote* vote;
  const Log* log;
  std::exception_ptr thrown;
  std::unique_lock<std::mutex> creation{per_process<Creation>().mutex};
};

Context::Context(const Config& config, Vote& vote, bool is_local)
    : out_of_band_(std::make_unique<OutOfBand>(&vote, &log_)) {
  const LogScope scope(log_);
  const WorkerScope recording(WorkerScope::Mode::Record, workers_,
                              context_settings(config, is_local));
  create_context(config);
  create_team(vote.group_info());
  out_of_band_->vote = nullptr;
  out_of_band_->creation.unlock();
}

Context::~Context() = default;

void Context::create_context(const Config& config) {
  ucc_context_config_h settings = nullptr;
  check(api_.ucc_context_config_read(config.lib, nullptr, &settings), "reading UCC's settings");
  api_.ucc_context_config_modify(settings, nullptr, "NET_DEVICES", "all");  // see WorkerScope
  api_.ucc_context_config_modify(settings, nullptr, "THROTTLE_PROGRESS", "0");
  api_.ucc_context_config_modify(settings, nullptr, "INTERNAL_OOB", "0");
  api_.ucc_context_config_modify(settings, "tl/ucp", "NPOLLS", "2");

  ucc_context_params_t params{};
  params.mask = UCC_CONTEXT_PARAM_FIELD_OOB;
  params.oob = out_of_band_->describe();
  const ucc_status_t status = api_.ucc_context_create(config.lib, &params, settings, &context_);
  api_.ucc_context_config_release(settings);
  check(status, "making a UCC context");
}

// Given an id and a rank map, UCC creates a team without communication. Only its SHARP layer uses
// the team's allgather.
void Context::create_team(const GroupInfo& group_info) {
  ucc_team_params_t params{};
  params.mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE |
                UCC_TEAM_PARAM_FIELD_TEAM_SIZE | UCC_TEAM_PARAM_FIELD_EP_MAP |
                UCC_TEAM_PARAM_FIELD_ID | UCC_TEAM_PARAM_FIELD_OOB;
  params.oob = out_of_band_->describe();
  params.ep = group_info.rank;
  params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
  params.team_size = group_info.size();
  params.ep_map.type = UCC_EP_MAP_FULL;
  params.ep_map.ep_num = group_info.size();
  params.id = 1;
  check(api_.ucc_team_create_post(&context_, 1, &params, &team_), "making a UCC team");
  ucc_status_t status = UCC_INPROGRESS;
  for (Stopwatch waited; status == UCC_INPROGRESS && waited.elapsed() < 5s;) {
    status = api_.ucc_team_create_test(team_);
  }
  check(status, "making a UCC team");
}

void Context::check(ucc_status_t status, const char* doing) const {
  if (out_of_band_->thrown) {
    std::rethrow_exception(out_of_band_->thrown);
  }
  if (status != UCC_OK || !log_.first_error.empty()) {
    throw EngineError(
        cat(doing, " failed",
            status == UCC_OK ? "" : cat(" (", lower(api_.ucc_status_string(status)), ")"),
            log_.quote()));
  }
}

Task Context::run(std::span<ucc_coll_args_t> calls) {
  std::vector<ucc_coll_req_h> requests;
  for (ucc_coll_args_t& call : calls) {
    const LogScope scope(log_);
    check(api_.ucc_collective_init(&call, &requests.emplace_back(), team_), "preparing a transfer");
    check(api_.ucc_collective_post(requests.back()), "starting a transfer");
  }
  ++running_;
  co_await until([&] { return has_finished(requests); });
  --running_;
}

// A call of ucc_context_progress advances only one request, so each request gets one.
bool Context::has_finished(std::vector<ucc_coll_req_h>& requests) {
  const LogScope scope(log_);
  std::erase_if(requests, [&](ucc_coll_req_h request) {
    if (ucc_collective_test(request) == UCC_INPROGRESS) {
      check(api_.ucc_context_progress(context_), "a transfer");
    }
    if (ucc_collective_test(request) == UCC_INPROGRESS) {
      return false;
    }
    check(ucc_collective_test(request), "a transfer");
    check(api_.ucc_collective_finalize(request), "ending a transfer");
    return true;
  });
  return requests.empty();
}

void Context::poll_ignoring_errors() {
  ScopedLog ignored;  // peers that have finished reset their connections
  api_.ucc_context_progress(context_);
}

void Context::release() {
  ScopedLog ignored;
  // First, because that completes the requests of UCC's unfinished tasks.
  std::ranges::for_each(workers_, api_.ucp_worker_destroy);
  const WorkerScope destroyed(WorkerScope::Mode::Destroyed, workers_);
  while (api_.ucc_team_destroy(team_) == UCC_INPROGRESS) {
  }
  api_.ucc_context_destroy(context_);
}

}  // namespace ucc_safe::ucc
