#pragma once

// What makes a request happen once, however often it is sent.

#include <google/protobuf/message.h>

#include <optional>
#include <string>

#include "server/store/store.h"

namespace reflexd {

// A request's id, with a digest that tells it from another under the same id.
struct RequestKey {
  std::string id;  // Empty for none.
  std::string sha256;

  template <typename Request>
  static RequestKey Of(const Request& request) {
    return Of(request.request_id(), request);
  }
  static RequestKey Of(const std::string& id,
                       const google::protobuf::Message& request);

  // What to store with the request's change. A request without an id has none.
  std::optional<Receipt> ToReceipt(
      const google::protobuf::Message* response = nullptr) const;
};

// Whether the request was applied before. If so, this fills in `response`.
absl::StatusOr<bool> WasApplied(Store& store, const RequestKey& key,
                                google::protobuf::Message* response = nullptr);

absl::Status RequestIdIsTaken(const std::string& id);

// Parses what a store returned.
absl::Status ParseRecord(const std::string& bytes,
                         google::protobuf::Message& record);

}  // namespace reflexd
