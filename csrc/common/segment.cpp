#include "common/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "common/error.h"
#include "common/hash.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

std::string file_name(std::uint64_t cookie) { return "ucc_safe-" + hex(cookie); }

}  // namespace

Segment::Segment(int fd, std::size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
  check_system(memory == MAP_FAILED ? -1 : 0, "mmap");
  memory_ = {static_cast<std::byte*>(memory), Unmap{size}};
  madvise(memory, size, MADV_DONTFORK);
}

void Segment::Unmap::operator()(std::byte* memory) const { munmap(memory, size); }

Segment Segment::create(std::size_t size) {
  const std::uint64_t cookie = random_word();
  const std::string name = file_name(cookie);
  UniqueFd file([&] { return memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  check_system(file.get(), "memfd_create");
  // Allocate in small steps, since a signal makes fallocate undo the interrupted one.
  constexpr std::size_t kStep = 256 * kKiB;
  for (std::size_t done = 0; done < size; done += kStep) {
    check_system(static_cast<int>(TEMP_FAILURE_RETRY(
                     fallocate(file.get(), 0, static_cast<off_t>(done),
                               static_cast<off_t>(std::min(kStep, size - done))))),
                 "reserving shared memory");
  }
  check_system(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL),
               "sealing shared memory");
  Segment segment(file.get(), size);
  segment.file_ = std::move(file);
  segment.cookie_ = cookie;
  return segment;
}

Segment Segment::create_or_private(std::size_t size) {
  try {
    return create(size);
  } catch (const std::system_error&) {
    return {-1, size};
  }
}

Segment Segment::attach(const Locator& locator, std::size_t size) {
  // Check the file's name before opening it: the pid may belong to an unrelated process here.
  const std::string path = cat("/proc/", locator.pid, "/fd/", locator.fd);
  if (!std::filesystem::read_symlink(path).string().starts_with("/memfd:" +
                                                                file_name(locator.cookie))) {
    throw std::runtime_error(path + " belongs to another process");
  }
  const UniqueFd file([&] { return open(path.c_str(), O_RDWR | O_CLOEXEC); });
  struct stat status{};
  check_system(file ? fstat(file.get(), &status) : -1, path.c_str());
  if (std::cmp_not_equal(status.st_size, size)) {
    throw std::runtime_error(path + " has the wrong size");
  }
  return {file.get(), size};
}

Segment::Locator Segment::locator() const { return {getpid(), file_.get(), cookie_}; }

}  // namespace ucc_safe
