#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <vector>

#include "core/base/text.h"
#include "grpc/reflection/v1alpha/reflection.pb.h"
#include "server/services/services.h"
#include "server/transport/router.h"

namespace reflexd {
namespace {

using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using Request = grpc::reflection::v1::ServerReflectionRequest;
using Response = grpc::reflection::v1::ServerReflectionResponse;

// The pool looks a name up again for each of its dots.
constexpr size_t kMaxNameBytes = 1024;

void SetNotFound(const std::string& name, Response& response) {
  auto& error = *response.mutable_error_response();
  error.set_error_code(static_cast<int>(absl::StatusCode::kNotFound));
  error.set_error_message("nothing is named " + Quote(name));
}

// Answers with `file` and all that it imports.
void SetFiles(const std::string& name, const FileDescriptor* file,
              Response& response) {
  if (file == nullptr) return SetNotFound(name, response);
  std::vector<const FileDescriptor*> files = {file};
  for (size_t i = 0; i < files.size(); ++i) {
    google::protobuf::FileDescriptorProto proto;
    files[i]->CopyTo(&proto);
    files[i]->CopyJsonNameTo(&proto);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        proto.SerializeAsString());
    for (int j = 0; j < files[i]->dependency_count(); ++j) {
      if (std::ranges::count(files, files[i]->dependency(j)) == 0) {
        files.push_back(files[i]->dependency(j));
      }
    }
  }
}

absl::Status Reflect(Router& router, const Request& request,
                     Response& response) {
  if (request.ByteSizeLong() > kMaxNameBytes) {
    return absl::InvalidArgumentError("the name is too long to exist");
  }
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  switch (request.message_request_case()) {
    case Request::kListServices:
      for (const std::string& name : router.services()) {
        response.mutable_list_services_response()->add_service()->set_name(
            name);
      }
      break;
    case Request::kFileByFilename:
      SetFiles(request.file_by_filename(),
               pool.FindFileByName(request.file_by_filename()), response);
      break;
    case Request::kFileContainingSymbol:
      SetFiles(request.file_containing_symbol(),
               pool.FindFileContainingSymbol(request.file_containing_symbol()),
               response);
      break;
    case Request::kAllExtensionNumbersOfType: {
      // Our protos have no extensions.
      const std::string& type = request.all_extension_numbers_of_type();
      response.mutable_all_extension_numbers_response()->set_base_type_name(
          type);
      if (pool.FindMessageTypeByName(type) == nullptr)
        SetNotFound(type, response);
      break;
    }
    case Request::kFileContainingExtension:
      SetNotFound("an extension of " +
                      request.file_containing_extension().containing_type(),
                  response);
      break;
    case Request::MESSAGE_REQUEST_NOT_SET:
      return absl::InvalidArgumentError("the request asks for nothing");
  }
  return absl::OkStatus();
}

}  // namespace

void AddReflectionService(Router& router) {
  // That file defines no message, so nothing else would get it linked.
  google::protobuf::internal::StrongReference(
      descriptor_table_grpc_2freflection_2fv1alpha_2freflection_2eproto);
  for (const std::string package : {"v1", "v1alpha"}) {
    router.AddFunction(
        "grpc.reflection." + package + ".ServerReflection.ServerReflectionInfo",
        Reflect, router);
  }
}

}  // namespace reflexd
