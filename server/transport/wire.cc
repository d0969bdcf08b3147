#include "server/transport/wire.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "google/rpc/status.pb.h"
#include "server/transport/message_guard.h"

namespace reflexd {
namespace {

// A status travels in trailers, which clients cap at 8 KiB. The message is
// percent-encoded there, and appears twice more in the details.
constexpr size_t kMaxStatusMessageBytes = 900;

}  // namespace

grpc::Status ToGrpcStatus(const absl::Status& status,
                          const google::protobuf::Message* detail) {
  if (status.ok()) return grpc::Status::OK;
  const auto code = static_cast<grpc::StatusCode>(status.code());
  const std::string message =
      Printable(status.message().substr(0, kMaxStatusMessageBytes));
  if (detail == nullptr || status.message().size() > kMaxStatusMessageBytes) {
    return {code, message};
  }
  google::rpc::Status details;
  details.set_code(code);
  details.set_message(message);
  std::ignore = details.add_details()->PackFrom(*detail);
  return {code, message, details.SerializeAsString()};
}

absl::Status ParseRequest(absl::string_view bytes,
                          google::protobuf::Message& request) {
  RETURN_IF_ERROR(CheckElementCount(*request.GetDescriptor(), bytes));
  if (request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::OkStatus();
  }
  return Invalid(
      "the request is not a valid %s, or holds text that is not UTF-8",
      request.GetTypeName());
}

absl::Status ParseRequest(grpc::ByteBuffer& buffer,
                          google::protobuf::Message& request) {
  grpc::Slice slice;
  if (!buffer.TrySingleSlice(&slice).ok()) buffer.DumpToSingleSlice(&slice);
  buffer.Clear();
  return ParseRequest(
      {reinterpret_cast<const char*>(slice.begin()), slice.size()}, request);
}

grpc::ByteBuffer SerializeReply(const google::protobuf::Message& response,
                                size_t size) {
  const grpc::Slice slice(size);
  std::ignore = response.SerializeWithCachedSizesToArray(
      const_cast<uint8_t*>(slice.begin()));
  return {&slice, 1};
}

}  // namespace reflexd
