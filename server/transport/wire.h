#pragma once

// Between messages and statuses, and what gRPC sends.

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include "absl/status/status.h"

namespace reflexd {

// `detail`, if it is not null, joins an error's details.
grpc::Status ToGrpcStatus(const absl::Status& status,
                          const google::protobuf::Message* detail);

absl::Status ParseRequest(absl::string_view bytes,
                          google::protobuf::Message& request);
// Empties `buffer`.
absl::Status ParseRequest(grpc::ByteBuffer& buffer,
                          google::protobuf::Message& request);

// `size` is what the response's ByteSizeLong has just returned.
grpc::ByteBuffer SerializeReply(const google::protobuf::Message& response,
                                size_t size);

}  // namespace reflexd
