#include "server/training/job_record.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/formats/native.h"
#include "server/training/datasets.h"

namespace reflexd {
namespace {

constexpr int kNoticesKept = 20;

}  // namespace

absl::Status SaveJob(Store& store, stored::Job& record,
                     const TrainerState* state) {
  const ObjectKey key{kJobKind, record.job().id()};
  if (state == nullptr)
    return store.PutObject(key, record.SerializeAsString(), {});
  const std::string native = WriteNative(state->graph);
  stored::Job next = record;
  next.mutable_job()->set_checkpoint_step(state->steps);
  *next.mutable_checkpoint_progress() = record.job().progress();
  next.set_checkpoint_data_sha256(record.job().data_sha256());
  next.set_native_size(native.size());
  next.set_number_count(state->numbers.size());
  next.set_updates(state->updates);
  next.set_first_loss(state->first_loss);
  next.set_checkpoint_loss(state->loss);
  RETURN_IF_ERROR(store.PutObject(key, next.SerializeAsString(),
                                  {native, ViewOfBytes(state->numbers)}));
  record.CopyFrom(next);
  return absl::OkStatus();
}

absl::StatusOr<TrainerState> ReadJobState(Store& store,
                                          const stored::Job& record) {
  std::string native(record.native_size(), '\0');
  std::vector<float> numbers(record.number_count());
  RETURN_IF_ERROR(ReadObjectData(store, {kJobKind, record.job().id()},
                                 {BytesOf(native), BytesOf(numbers)}));
  ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadNative(native));
  return TrainerState{std::move(checkpoint.graph),
                      std::move(numbers),
                      static_cast<int64_t>(record.job().checkpoint_step()),
                      static_cast<int64_t>(record.updates()),
                      record.first_loss(),
                      record.checkpoint_loss()};
}

std::string JobStateName(api::JobState state) {
  return absl::AsciiStrToLower(
      absl::StripPrefix(api::JobState_Name(state), "JOB_STATE_"));
}

void AddNotice(api::Job& job, const std::string& notice) {
  if (std::ranges::count(job.notices(), notice) > 0) return;
  if (job.notices_size() == kNoticesKept)
    job.mutable_notices()->DeleteSubrange(0, 1);
  job.add_notices(notice);
}

}  // namespace reflexd
