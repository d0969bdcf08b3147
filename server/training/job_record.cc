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

absl::Status SaveJob(Store& store, const stored::Job& record,
                     const RequestKey& request) {
  return store.PutObject({kJobKind, record.job().id()},
                         record.SerializeAsString(), {}, request.ToReceipt());
}

absl::StatusOr<stored::Job> SaveCheckpoint(Store& store,
                                           JobCheckpoint checkpoint) {
  const std::string native = WriteNative(checkpoint.policy);
  stored::Job& record = checkpoint.record;
  *record.mutable_checkpoint_progress() = record.job().progress();
  record.set_checkpoint_data_sha256(record.job().data_sha256());
  record.set_native_size(native.size());
  record.set_number_count(checkpoint.numbers.size());
  RETURN_IF_ERROR(
      store.PutObject({kJobKind, record.job().id()}, record.SerializeAsString(),
                      {native, ViewOfBytes(checkpoint.numbers)}, std::nullopt));
  return std::move(record);
}

absl::StatusOr<JobCheckpoint> ReadCheckpoint(Store& store,
                                             const stored::Job& record) {
  std::string native(record.native_size(), '\0');
  std::vector<float> numbers(record.number_count());
  RETURN_IF_ERROR(ReadObjectData(store, {kJobKind, record.job().id()},
                                 {BytesOf(native), BytesOf(numbers)}));
  ASSIGN_OR_RETURN(Checkpoint file, ReadNative(native));
  return JobCheckpoint{std::move(file.graph), std::move(numbers), record};
}

void AddToHistory(stored::Job& record, const api::Progress& point) {
  // The points are `history_stride` steps apart, and that doubles when they are
  // too many.
  auto& history = *record.mutable_job()->mutable_history();
  if (!history.empty() &&
      point.step() < history.rbegin()->step() + record.history_stride())
    return;
  if (history.size() == kHistoryPoints) {
    for (int i = 1; i < kHistoryPoints / 2; ++i) history[i] = history[2 * i];
    history.DeleteSubrange(kHistoryPoints / 2, kHistoryPoints / 2);
    record.set_history_stride(2 * record.history_stride());
  }
  *history.Add() = point;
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
