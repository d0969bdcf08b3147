#pragma once

// Sessions that leave a server or enter one: by RPC, and through the store.

#include <memory>
#include <optional>
#include <vector>

#include "server/lifecycle/catalog.h"
#include "server/lifecycle/directory_stamp.h"

namespace reflexd {

// Used by one thread at a time.
class SessionExport {
 public:
  explicit SessionExport(const Dispatcher& dispatcher)
      : dispatcher_(dispatcher) {}

  // Fills in the next message, or returns false after the last.
  absl::StatusOr<bool> Next(const api::ExportSessionsRequest& request,
                            api::ExportSessionsResponse& message);

 private:
  const Dispatcher& dispatcher_;
  std::shared_ptr<Stepper> stepper_;
  std::optional<size_t> position_ = 0;
};

// Nothing changes before Finish succeeds. Used by one thread at a time.
class SessionImport {
 public:
  SessionImport(const Dispatcher& dispatcher, MemoryBudget& transfers)
      : dispatcher_(dispatcher), share_(transfers) {}

  absl::Status Add(const api::ImportSessionsRequest& message);
  absl::Status Finish(api::ImportSessionsResponse& response,
                      const std::function<bool()>& cancelled);

 private:
  const Dispatcher& dispatcher_;
  MemoryBudget::Share share_;
  std::shared_ptr<Stepper> stepper_;
  std::vector<SessionImage> images_;
};

void WriteDuration(Duration duration, google::protobuf::Duration& message);

std::string StoredSessionKey(absl::string_view owner, absl::string_view id);

// For sessions from a backup, whose robots may have run on since.
void MarkAsCopies(api::ExportSessionsResponse& saved);

// Opens sessions from the store, and logs those that no version suits. Returns
// how many.
absl::StatusOr<int64_t> OpenSavedSessions(
    const api::ExportSessionsResponse& saved, Stepper& stepper);

// Stops all steps, and saves every session. Returns how many.
absl::StatusOr<int64_t> SuspendSessions(Dispatcher& dispatcher, Store& store,
                                        DirectoryStamp stamp);

// Opens the saved sessions and removes them from the store, so that a later
// crash cannot bring their old state back. Returns how many.
absl::StatusOr<int64_t> ResumeSessions(Dispatcher& dispatcher, Store& store,
                                       DirectoryStamp stamp);

}  // namespace reflexd
