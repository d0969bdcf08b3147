#pragma once

// The memory that calls and their messages take, and each client's share of it.

#include <cstddef>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "server/observe/metrics.h"
#include "server/transport/fair_budget.h"

namespace reflexd {

// What all the calls of a server share. Thread-safe.
class CallBudgets {
 public:
  explicit CallBudgets(int64_t max_request_bytes);

  // The limit on requests in progress, and also on those still arriving.
  int64_t request_bytes() const { return requests_.limit(); }

  // Gives freed memory back to the system once a burst of large messages is
  // over. Call it about once a second, from one thread.
  void TrimHeap();
  void Collect(MetricSink& sink) const;

 private:
  friend class CallMemory;

  FairBudget calls_;     // Open ones.
  FairBudget requests_;  // Bytes, from reading a request to having its reply.
  FairBudget replies_;   // Bytes, until the client has taken them.
  FairBudget kept_;      // Bytes, of buffers that streams keep for reuse.
  FairBudget shared_;    // Bytes, of the mailboxes of shared memory.
  int64_t returned_at_trim_ = 0;
  int64_t returned_at_look_ = 0;
};

// One call's shares. Only the thread that has the call's turn may use it.
class CallMemory {
 public:
  // A message up to this size counts as part of its call, and takes no lock.
  static constexpr size_t kSmallBytes = size_t{16} * 1024;

  // `client` must outlive this, and not change after the first reservation.
  CallMemory(CallBudgets& budgets, const std::string& client);

  absl::Status ReserveCall();
  absl::Status ReserveShared(size_t bytes);
  absl::Status ReserveRequest(size_t bytes, size_t max_request_bytes);
  // For a request of `bytes`, whose frames have `samples`, and take
  // `held_bytes` once decoded. Returns the size of a message that would take as
  // much as the frames.
  absl::StatusOr<size_t> ReservePixels(size_t bytes, size_t samples,
                                       size_t held_bytes,
                                       size_t max_request_bytes);
  absl::Status ReserveReply(size_t bytes);

  // Returns whether a stream may keep the buffers of an exchange of this size.
  bool KeepBuffers(size_t bytes);
  // Only the serialized reply, of `reply_bytes`, is left.
  void NoteBuffersFreed(size_t reply_bytes);
  // If the client is slow to take the reply, and another finds no room,
  // `cancel` is called on that one's thread.
  void NoteSending(size_t reply_bytes, std::function<void()> cancel);
  void ReleaseReply() { reply_.Release(); }
  void ReleaseRequest() { request_.Release(); }

 private:
  CallBudgets& budgets_;
  FairBudget::Share call_;
  FairBudget::Share request_;
  FairBudget::Share reply_;
  FairBudget::Share kept_;
  FairBudget::Share shared_;
};

}  // namespace reflexd
