// torchrun sends SIGTERM within 0.1 s of a rank's death, before the survivors' calls have raised.
#include <semaphore.h>
#include <unistd.h>

#include "c10d/live_groups.h"
#include "common/log.h"
#include "diagnostics/report.h"
#include "python/internal.h"

namespace ucc_safe::python {
namespace {

constexpr auto kTimeToDetectLoss = 50ms;
constexpr auto kSignalSkew = 150ms;  // between the ranks' SIGTERMs
constexpr auto kTimeToRaise = 2s;

sem_t terminations;
std::atomic<pid_t> delaying_process{0};

void die_of_sigterm() {
  std::ignore = std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

void on_sigterm(int /*number*/) {
  if (action_of(SIGTERM).sa_handler != on_sigterm) {
    return;  // a later handler has called this one, and decides what happens
  }
  if (delaying_process == getpid()) {
    sem_post(&terminations);
  } else {
    die_of_sigterm();  // a forked child
  }
}

void await_sigterm() {
  while (sem_wait(&terminations) != 0) {
  }
  std::this_thread::sleep_for(kTimeToDetectLoss);
  if (!first_known_loss()) {
    // All ranks are being stopped. Wait, so that the others do not blame this rank's exit.
    std::this_thread::sleep_for(kSignalSkew);
    die_of_sigterm();
    return;
  }
  std::this_thread::sleep_for(kTimeToRaise);
  // A rank that has raised the error has closed its groups by now.
  if (const auto loss = first_known_loss(); loss && !contains(loss->ranks, own_rank())) {
    log(Level::Error, cat("PeerError: ", loss->message, "\n  SIGTERM now ends this rank."));
    report({"PeerError", loss->message, "", loss->ranks, true});
  }
  die_of_sigterm();
}

}  // namespace

// If a peer is lost, SIGTERM then ends this process only after it has had time to raise the error.
// Does nothing if the application handles or ignores SIGTERM.
void delay_sigterm_after_a_loss() {
  const auto handler = action_of(SIGTERM).sa_handler;
  if (delaying_process == getpid() || (handler != SIG_DFL && handler != on_sigterm)) {
    return;
  }
  sem_init(&terminations, 0, 0);
  start_thread("ucc_safe:term", await_sigterm).detach();
  delaying_process = getpid();
  std::ignore = std::signal(SIGTERM, on_sigterm);
}

}  // namespace ucc_safe::python
