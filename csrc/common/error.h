// Error types, and helpers for their messages.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ucc_safe {

struct Failure {
  enum class Kind : std::uint8_t {
    Other,
    Bootstrap,
    Peer,
    Mismatch,
    Timeout,
    Aborted,
    Last = Aborted
  };

  Kind kind = Kind::Other;
  std::vector<int> ranks;  // the global ranks at fault
  std::string message;

  void fields(auto& io) { io(kind, ranks, message); }
};

// The name of the Python exception.
std::string_view error_name(Failure::Kind kind);

// An exception that carries a diagnosed Failure to the user.
class Error : public std::exception {
 public:
  explicit Error(Failure failure) : failure_(std::move(failure)) {}
  Error(Failure::Kind kind, std::vector<int> ranks, std::string message)
      : failure_{kind, std::move(ranks), std::move(message)} {}

  const Failure& failure() const { return failure_; }
  const char* what() const noexcept override { return failure_.message.c_str(); }

 private:
  Failure failure_;
};

// Thrown by all ranks at the same point of a collective. It fails that call, and not its group.
struct Refusal : Error {
  using Error::Error;
};

// An error inside an engine. It is often the first symptom of a lost rank, so the group waits
// briefly for the failure detector's diagnosis before it reports this.
struct EngineError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Carries an exception from a Python signal handler. Not a std::exception, so that ordinary catch
// clauses do not swallow it.
struct Interrupted {
  std::exception_ptr raised;
  std::string remark;  // tells other ranks what was raised
};

// Called every few dozen milliseconds during a wait, with no lock held. It ends the wait by
// throwing.
using CancelCheck = std::function<void()>;

// "rank 3" or "ranks 1, 2 and 5".
std::string name_ranks(std::vector<int> ranks);

// Returns the result of a system call, or throws std::system_error if it is negative.
int check_system(int result, const char* call);

// The message without the backtrace that torch appends.
std::string first_line(const std::exception& error);

// The Failure of an Error. For other exceptions, "it failed on rank 3: ...".
Failure failure_on(int rank, const std::exception& error);

std::string system_message(int error_number);

}  // namespace ucc_safe
