#include "server/sessions/dispatcher.h"

#include <string_view>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr size_t kNamesSuggested = 10;

}  // namespace

Dispatcher::Dispatcher(const DispatcherOptions& options, const Clock& clock)
    : clock_(clock),
      options_(options),
      quota_(options.session_limit),
      // A GPU wants two batches in flight, each waited for by a thread.
      step_workers_(std::max(options.threads, 2)),
      evaluations_(options.threads, options.max_queue_time, clock) {}

void Dispatcher::Publish(ModelSnapshot snapshot) {
  if (const auto stepper = Find(snapshot.name); stepper.ok()) {
    (*stepper)->recorder().Configure(snapshot);
    (*stepper)->outcome_tally().Configure(snapshot);
    (*stepper)->shadow_feed().Configure(snapshot);
    return (*stepper)->model().Publish(std::move(snapshot));
  }
  const auto stepper = std::make_shared<Stepper>(
      std::move(snapshot),
      StepperContext{clock_, options_.session_ttl, quota_, step_workers_,
                     stopped_, source_, options_.max_queue_time, &pacer_});
  const MutexLock lock(mutex_);
  steppers_[stepper->model().name()] = stepper;
}

void Dispatcher::Remove(const std::string& model) {
  decltype(steppers_)::node_type removed;  // Freed after the lock.
  const MutexLock lock(mutex_);
  removed = steppers_.extract(model);
}

void Dispatcher::PostChore(std::function<void()> chore) {
  step_workers_.Post(StepWorkers::Pace::kSlow,
                     [this, chore = std::move(chore)] {
                       chore();
                       step_workers_.Finished();
                     });
}

void Dispatcher::Stop() {
  stopped_ = true;
  pacer_.Stop();
  for (const auto& stepper : List()) {
    while (!stepper->idle())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

absl::StatusOr<std::shared_ptr<Stepper>> Dispatcher::Find(
    absl::string_view model) const {
  {
    const MutexLock lock(mutex_);
    const auto found =
        steppers_.find(std::string_view(model.data(), model.size()));
    if (found != steppers_.end()) return found->second;
  }
  return NoSuchModel(model);
}

absl::Status Dispatcher::NoSuchModel(absl::string_view model) const {
  const MutexLock lock(mutex_);
  std::vector<absl::string_view> names;
  for (const auto& [name, stepper] : steppers_) {
    const bool enough = names.size() == kNamesSuggested;
    names.emplace_back(enough ? absl::string_view("...") : name);
    if (enough) break;
  }
  return absl::NotFoundError(
      absl::StrFormat("no model is named %s; this server has %s", Quote(model),
                      names.empty() ? "none" : absl::StrJoin(names, ", ")));
}

std::vector<std::shared_ptr<Stepper>> Dispatcher::List() const {
  std::vector<std::shared_ptr<Stepper>> steppers;
  const MutexLock lock(mutex_);
  for (const auto& [name, stepper] : steppers_) steppers.push_back(stepper);
  return steppers;
}

void Dispatcher::Sweep() {
  for (const auto& stepper : List()) stepper->sessions().Sweep();
}

}  // namespace reflexd
