// Memory shared between the processes of one host.
#pragma once

#include <cstdint>
#include <memory>

#include "common/process.h"

namespace ucc_safe {

// A mapped memfd, initially zero. It needs no name or space in /dev/shm, only the same user can
// open it, and it is freed when the last process that maps it ends, even by a crash. Its pages are
// allocated up front and its size is sealed, so access never raises SIGBUS.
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
  // Where memfd is forbidden, falls back to private memory, which no other process can attach.
  static Segment create_or_private(std::size_t size);

  std::byte* data() const { return memory_.get(); }
  Locator locator() const;
  void close_file() { file_ = {}; }  // prevents new attaches; existing mappings stay valid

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
