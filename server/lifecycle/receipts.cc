#include "server/lifecycle/receipts.h"

#include "absl/strings/str_cat.h"
#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "reflex/stored/records.pb.h"

namespace reflexd {

RequestKey RequestKey::Of(const std::string& id,
                          const google::protobuf::Message& request) {
  if (id.empty()) return {};
  // No request has a map, so equal ones serialize alike.
  return {id, Sha256Hex(absl::StrCat(request.GetTypeName(), "/",
                                     request.SerializeAsString()))};
}

std::optional<Receipt> RequestKey::ToReceipt(
    const google::protobuf::Message* response) const {
  if (id.empty()) return std::nullopt;
  reflex::stored::Receipt receipt;
  receipt.set_request_sha256(sha256);
  if (response != nullptr) receipt.set_response(response->SerializeAsString());
  return Receipt{id, receipt.SerializeAsString()};
}

absl::StatusOr<bool> WasApplied(Store& store, const RequestKey& key,
                                google::protobuf::Message* response) {
  constexpr size_t kMaxRequestIdBytes = 256;
  if (key.id.empty()) return false;
  if (key.id.size() > kMaxRequestIdBytes) {
    return Invalid("a request id may have %d bytes, not %d", kMaxRequestIdBytes,
                   key.id.size());
  }
  const absl::StatusOr<std::string> bytes = store.ReadReceipt(key.id);
  if (absl::IsNotFound(bytes.status())) return false;
  RETURN_IF_ERROR(bytes.status());
  reflex::stored::Receipt receipt;
  RETURN_IF_ERROR(ParseRecord(*bytes, receipt));
  if (receipt.request_sha256() != key.sha256) return RequestIdIsTaken(key.id);
  if (response != nullptr)
    RETURN_IF_ERROR(ParseRecord(receipt.response(), *response));
  return true;
}

absl::Status RequestIdIsTaken(const std::string& id) {
  return absl::AlreadyExistsError(absl::StrFormat(
      "request id %s was used for a different request; give each its own",
      Quote(id)));
}

absl::Status ParseRecord(const std::string& bytes,
                         google::protobuf::Message& record) {
  if (record.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the store holds a damaged ",
                                          record.GetTypeName(),
                                          "; restore it from a backup"));
}

}  // namespace reflexd
