#include "tensors/batch_work.h"

#include "common/clock.h"

namespace ucc_safe {

using Future = c10::ivalue::Future;

std::exception_ptr BatchWork::exception() const {
  const auto failed = std::ranges::find_if_not(works_, &Work::isSuccess);
  return failed == works_.end() ? nullptr : (*failed)->exception();
}

int BatchWork::sourceRank() const {
  TORCH_CHECK(works_.size() == 1, "only a recv that has finished has a source");
  return works_[0]->sourceRank();
}

std::vector<at::Tensor> BatchWork::result() {
  std::vector<at::Tensor> all;
  for (const WorkPtr& work : works_) {
    std::ranges::move(work->result(), std::back_inserter(all));
  }
  return all;
}

bool BatchWork::wait(std::chrono::milliseconds timeout) {
  const auto start = Clock::now();
  for (const WorkPtr& work : works_) {
    const auto spent = std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
    work->wait(timeout == kNoTimeout ? timeout : std::max(timeout - spent, 1ms));
  }
  c10d::Work::synchronize();  // takes it off torch's list of unwaited functional collectives
  return true;
}

FuturePtr BatchWork::getFuture() {
  c10::List<FuturePtr> futures(c10::FutureType::create(c10::ListType::ofTensors()));
  std::vector<c10::Device> devices;
  for (const WorkPtr& work : works_) {
    const auto future = work->getFuture();
    futures.push_back(future);
    std::ranges::copy(future->devices(), std::back_inserter(devices));
  }
  auto whole = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
  c10::collectAll(futures)->addCallback([futures, whole](Future& all) {
    if (all.hasError()) {
      whole->setError(all.exception_ptr());
      return;
    }
    std::vector<at::Tensor> results;
    for (const FuturePtr& future : futures.vec()) {
      future->wait();  // orders the current stream, on which `whole` records its event
      std::ranges::move(future->value().toTensorVector(), std::back_inserter(results));
    }
    whole->markCompleted(results);
  });
  return whole;
}

FuturePtr BatchWork::getFutureResult() {
  c10::List<FuturePtr> results(c10::FutureType::create(c10::AnyEnumType::get()));
  for (const WorkPtr& work : works_) {
    results.push_back(work->getFutureResult());
  }
  const auto worst = [results](Future& /*all*/) {
    auto result = c10d::WorkResult::SUCCESS;
    for (const FuturePtr& one : results.vec()) {
      result = std::max(result, result_in(*one));
    }
    return c10::IValue(static_cast<int>(result));
  };
  return c10::collectAll(results)->then(worst, c10::AnyEnumType::get());
}

}  // namespace ucc_safe
