#include "server/models/model.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

absl::StatusOr<std::shared_ptr<const Guards>> FitGuards(
    const ModelSnapshot& snapshot, const Version& version) {
  ASSIGN_OR_RETURN(
      const GuardSettings settings,
      CarryOver(snapshot.guard_settings, *snapshot.active, version));
  return Guards::Fit(settings, version);
}

}  // namespace

const Version* ModelSnapshot::Kept(uint64_t number) const {
  if (learning != nullptr && learning->number() == number)
    return learning.get();
  const auto found = versions.find(number);
  return found == versions.end() ? nullptr : found->second.get();
}

absl::StatusOr<VersionPtr> ModelSnapshot::Find(uint64_t number) const {
  if (number == 0) return active;
  const auto found = versions.find(number);
  if (found == versions.end())
    return NoSuchVersion(name, number, active->number());
  if (!revoked.contains(number)) return found->second;
  return absl::FailedPreconditionError(absl::StrFormat(
      "model '%s' version %d is revoked; use version 0, the active one", name,
      number));
}

absl::StatusOr<std::shared_ptr<const Guards>> ModelSnapshot::GuardsOf(
    const Version& version) const {
  if (guard_settings.empty()) return nullptr;
  // Two learning versions of one job have the same number.
  const auto found = version.learning() && &version != learning.get()
                         ? guards.end()
                         : guards.find(version.number());
  // A session may outlast its version's place in the model.
  const auto fitted =
      found != guards.end() ? found->second : FitGuards(*this, version);
  if (fitted.ok()) return fitted;
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s, or go on with the active version", fitted.status().message()));
}

absl::StatusOr<std::shared_ptr<const Guards>> ModelSnapshot::ChunkGuardsOf(
    const Version& version, absl::string_view output) const {
  RETURN_IF_ERROR(GuardsOf(version).status());
  ASSIGN_OR_RETURN(const GuardSettings settings,
                   CarryOver(guard_settings, *active, version));
  return Guards::FitChunk(settings, version, output);
}

absl::Status NoSuchVersion(absl::string_view model, uint64_t number,
                           uint64_t active) {
  if (IsLearningVersion(number)) {
    return absl::NotFoundError(absl::StrFormat(
        "version %d stands for the changing weights of a learning job, which "
        "only exploring sessions run; the active version of model '%s' is %d",
        number, model, active));
  }
  return absl::NotFoundError(
      absl::StrFormat("model '%s' has no version %d; the active one is %d",
                      model, number, active));
}

Model::Model(ModelSnapshot snapshot)
    : name_(snapshot.name), snapshot_(Complete(std::move(snapshot))) {}

std::shared_ptr<const ModelSnapshot> Model::Complete(
    ModelSnapshot snapshot) const {
  snapshot.violations = violations_;
  snapshot.guards.clear();
  if (!snapshot.guard_settings.empty()) {
    for (const auto& [number, version] : snapshot.versions)
      snapshot.guards[number] = FitGuards(snapshot, *version);
    if (const VersionPtr& learning = snapshot.learning)
      snapshot.guards[learning->number()] = FitGuards(snapshot, *learning);
  }
  return std::make_shared<const ModelSnapshot>(std::move(snapshot));
}

std::shared_ptr<const ModelSnapshot> Model::snapshot() const {
  const MutexLock lock(mutex_);
  return snapshot_;
}

void Model::Publish(ModelSnapshot snapshot) {
  const MutexLock lock(changing_);
  snapshot.learning = this->snapshot()->learning;
  Replace(Complete(std::move(snapshot)));
}

absl::Status Model::SetLearning(VersionPtr version) {
  const MutexLock lock(changing_);
  ModelSnapshot changed = *snapshot();
  if (version != nullptr && !changed.guard_settings.empty())
    RETURN_IF_ERROR(FitGuards(changed, *version).status());
  changed.learning = std::move(version);
  Replace(Complete(std::move(changed)));
  return absl::OkStatus();
}

void Model::Replace(std::shared_ptr<const ModelSnapshot> snapshot) {
  // The old one is released after the lock, as that may free a version.
  const MutexLock lock(mutex_);
  snapshot_.swap(snapshot);
}

absl::Status CheckModelName(absl::string_view name) {
  constexpr size_t kMaxBytes = 128;
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  if (!name.empty() && name.size() <= kMaxBytes &&
      absl::ascii_isalnum(name[0]) && std::ranges::all_of(name, plain)) {
    return absl::OkStatus();
  }
  return Invalid(
      "%s cannot name a model; use 1 to %d letters, digits, '_', '-' and '.', "
      "starting with a letter or a digit",
      Quote(name), kMaxBytes);
}

}  // namespace reflexd
