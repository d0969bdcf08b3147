#include "server/transport/call_memory.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/machine.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// Of an open call with small messages, here and in gRPC.
constexpr int64_t kBytesOfCall = int64_t{64} * 1024;

// A message exists twice: as bytes and as an object. One that is too large for
// that still fits a budget that is otherwise nearly unused.
int64_t CostOfMessage(size_t bytes, const FairBudget& budget) {
  if (bytes <= CallMemory::kSmallBytes) return 0;
  return std::min(2 * static_cast<int64_t>(bytes), budget.limit() / 4 * 3);
}

}  // namespace

CallBudgets::CallBudgets(int64_t max_request_bytes)
    : calls_(
          std::max<int64_t>(AvailableMemoryBytes() / 4 / kBytesOfCall, 20'000)),
      requests_(std::max({AvailableMemoryBytes() / 8, 512 * kMebibyte,
                          4 * max_request_bytes})),
      replies_(384 * kMebibyte),
      kept_(64 * kMebibyte),
      shared_(std::min(AvailableMemoryBytes() / 8, 1024 * kMebibyte)) {}

void CallBudgets::TrimHeap() {
  const int64_t returned = requests_.returned() + replies_.returned();
  const bool is_quiet = std::exchange(returned_at_look_, returned) == returned;
  if (!is_quiet || returned - returned_at_trim_ < 128 * kMebibyte) return;
  returned_at_trim_ = returned;
  malloc_trim(0);
}

void CallBudgets::Collect(MetricSink& sink) const {
  for (const auto& [budget, kind] : {std::pair{&requests_, "requests"},
                                     {&replies_, "replies"},
                                     {&kept_, "kept"},
                                     {&shared_, "shared"}}) {
    sink.AddGauge("reflexd_message_bytes", "Memory reserved for messages.",
                  {{"kind", kind}}, static_cast<double>(budget->used()));
  }
}

CallMemory::CallMemory(CallBudgets& budgets, const std::string& client)
    : budgets_(budgets),
      call_(budgets.calls_, client),
      request_(budgets.requests_, client),
      reply_(budgets.replies_, client),
      kept_(budgets.kept_, client),
      shared_(budgets.shared_, client) {}

absl::Status CallMemory::ReserveCall() {
  if (call_.GrowTo(1)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "this client has its share of the server's %d open calls; close some "
      "streams, or add a replica",
      budgets_.calls_.limit()));
}

absl::Status CallMemory::ReserveShared(size_t bytes) {
  if (shared_.GrowTo(static_cast<int64_t>(bytes))) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("this client has its share of the %s of shared memory",
                      FormatBytes(budgets_.shared_.limit())));
}

absl::Status CallMemory::ReserveRequest(size_t bytes,
                                        size_t max_request_bytes) {
  if (bytes > max_request_bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the request has %d bytes, and the limit is %d; split it, or raise "
        "--max-request-bytes",
        bytes, max_request_bytes));
  }
  if (request_.GrowTo(CostOfMessage(bytes, budgets_.requests_)))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "a request of %s does not fit this client's share of the %s for requests "
      "in progress; send fewer at once, or add a replica",
      FormatBytes(static_cast<int64_t>(bytes)),
      FormatBytes(budgets_.requests_.limit())));
}

absl::StatusOr<size_t> CallMemory::ReservePixels(size_t bytes, size_t samples,
                                                 size_t held_bytes,
                                                 size_t max_request_bytes) {
  if (bytes + samples > max_request_bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the request has %d bytes with its frames decoded, and the limit is "
        "%d; split it, or raise --max-request-bytes",
        bytes + samples, max_request_bytes));
  }
  const size_t as_message = (held_bytes + 1) / 2;  // A message counts twice.
  RETURN_IF_ERROR(ReserveRequest(bytes + as_message, SIZE_MAX));
  return as_message;
}

absl::Status CallMemory::ReserveReply(size_t bytes) {
  if (reply_.GrowTo(CostOfMessage(bytes, budgets_.replies_)))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "a reply of %s does not fit this client's share of the %s for replies in "
      "flight; read the earlier replies, or ask for fewer at once",
      FormatBytes(static_cast<int64_t>(bytes)),
      FormatBytes(budgets_.replies_.limit())));
}

bool CallMemory::KeepBuffers(size_t bytes) {
  return bytes <= 2 * kSmallBytes ||
         (bytes <= 4 * kMebibyte &&
          kept_.GrowTo(CostOfMessage(bytes, budgets_.kept_)));
}

void CallMemory::NoteBuffersFreed(size_t reply_bytes) {
  request_.Release();
  kept_.Release();
  reply_.ShrinkTo(static_cast<int64_t>(reply_bytes));
}

void CallMemory::NoteSending(size_t reply_bytes, std::function<void()> cancel) {
  constexpr double kSlowBytesPerSecond = 10e6;
  reply_.AllowReclaiming(
      Clock().Now() + DurationOf(2 + static_cast<double>(reply_bytes) /
                                         kSlowBytesPerSecond),
      std::move(cancel));
}

}  // namespace reflexd
