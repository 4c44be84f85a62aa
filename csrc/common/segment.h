// Memory shared between the processes of one host.
#pragma once

#include <cstdint>
#include <memory>

#include "common/process.h"

namespace ucc_safe {

// An anonymous memory file: it has no name in /dev/shm and no limit from it, only the same user can
// open it, and it goes with the last process that maps it, however that one ends. All its pages are
// reserved and its size is sealed, so touching it never raises SIGBUS. It starts as zeros.
class Segment {
 public:
  struct Locator {
    int pid = 0;
    int fd = -1;
    std::uint64_t cookie = 0;  // random, and part of the file's name
    void fields(auto& io) { io(pid, fd, cookie); }
  };

  // These throw std::runtime_error.
  static Segment create(std::size_t size);
  static Segment attach(const Locator& locator, std::size_t size);
  // Where memory files are forbidden, gives memory that nobody can attach.
  static Segment create_or_private(std::size_t size);

  std::byte* data() const { return memory_.get(); }
  Locator locator() const;
  void stop_offering() { file_ = {}; }  // those who have attached keep it

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* memory) const;
  };

  Segment(int fd, std::size_t size);

  std::unique_ptr<std::byte, Unmap> memory_;
  UniqueFd file_;
  std::uint64_t cookie_ = 0;
};

}  // namespace ucc_safe
