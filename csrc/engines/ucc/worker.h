// The UCP worker that carries send and recv for all groups of a process.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <mutex>

#include "engines/engine.h"
#include "engines/ucc/config.h"
#include "engines/ucc/log_hook.h"
#include "membership/membership_view.h"

namespace ucc_safe::ucc {

// UCC's own send and recv have short tags, no wildcard and no cancellation, so we use UCP directly.
// The worker outlives failed groups, so it transfers only buffers that it owns, and tracks errors
// per peer. Thread-safe.
class Worker {
 public:
  // The live worker for `config`, or a new one. Throws EngineError.
  static std::shared_ptr<Worker> shared(const Config& config);

  explicit Worker(const Config& config);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  const std::string& address() const { return address_; }
  void poll_ignoring_errors();

 private:
  friend class WorkerChannel;

  // A frame that is being sent or received.
  struct Frame {
    std::unique_ptr<std::byte[]> bytes;
    std::size_t size = 0;
    void* request = nullptr;
    ucs_status_t status = UCS_OK;
  };

  using Frames = std::deque<Frame>;
  using Inbox = std::map<int, Frames>;  // by sender

  struct Endpoint {
    ucp_ep_h handle = nullptr;
    ucs_status_t status = UCS_OK;
  };

  // These need mutex_.
  std::shared_ptr<Endpoint> endpoint(const std::string& address);
  void close(Endpoint& endpoint);
  Frame new_frame(std::size_t size);
  void recycle(Frame frame);
  static void track_request(Frame& frame, ucs_status_ptr_t started);
  bool is_complete(Frame& frame) const;
  void progress();
  void abandon(Frames frames);

  const Library& api_ = library();
  UcxContext context_;
  std::unique_ptr<ucp_worker, decltype(Library::ucp_worker_destroy)> worker_;
  std::string address_;

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Endpoint>> endpoints_;  // by address
  std::map<std::uint64_t, Inbox> inboxes_;                      // by the receiver's bits of the tag
  std::list<Frame> abandoned_;  // of closed channels, kept until UCX completes them
  std::vector<std::unique_ptr<std::byte[]>> spare_buffers_;
};

// One group's Channel over the shared worker.
class WorkerChannel final : public Channel {
 public:
  WorkerChannel(std::shared_ptr<Worker> worker, GroupId group, int rank,
                std::vector<std::string> addresses);
  WorkerChannel(const WorkerChannel&) = delete;
  WorkerChannel& operator=(const WorkerChannel&) = delete;
  ~WorkerChannel() override;

  Worker& worker() { return *worker_; }

  std::size_t max_frame() const override;
  bool try_send(int peer, ConstBytes head, ConstBytes body) override;
  std::size_t unflushed(int peer) override;
  bool poll(Receiver& receiver) override;

 private:
  bool reclaim(Worker::Frames& sent);  // needs the worker's mutex

  const std::shared_ptr<Worker> worker_;
  const GroupId group_;
  const std::uint64_t inbox_;
  const int rank_;
  const std::vector<std::string> addresses_;
  std::map<int, Worker::Frames> sent_;  // by receiver
  std::map<int, std::shared_ptr<Worker::Endpoint>> endpoints_;
  Log log_;
};

}  // namespace ucc_safe::ucc
