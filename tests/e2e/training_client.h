#pragma once

#include <google/protobuf/text_format.h>

#include <map>
#include <string>

#include "core/graph/tensor.h"
#include "tests/e2e/client.h"
#include "tests/support/testing.h"

namespace reflexd {

// The Training service, over a connection of its own. `fields` is a request in
// Protobuf's text format.
class TrainingClient {
 public:
  using Data = std::map<std::string, Tensor>;

  explicit TrainingClient(const std::string& address) : client_(address) {}

  template <typename Request>
  static Request Make(const std::string& fields, const Data& data = {}) {
    Request request;
    if (!google::protobuf::TextFormat::ParseFromString(fields, &request)) {
      throw std::invalid_argument(std::string(request.GetTypeName()) +
                                  " has no " + fields);
    }
    if constexpr (requires { request.add_arrays(); }) {
      for (const auto& [name, array] : data) {
        api::Tensor& tensor = *request.add_arrays();
        tensor.set_name(name);
        tensor.mutable_shape()->Assign(array.shape.begin(), array.shape.end());
        tensor.mutable_values()->Assign(array.values.begin(),
                                        array.values.end());
      }
    }
    return request;
  }

  // The method is the request's name without "Request".
  template <typename Request, typename Response = api::Job>
  absl::StatusOr<Response> Call(const std::string& fields,
                                const Data& data = {}) const {
    return client_.Unary<Response>(MethodOf<Request>(),
                                   Make<Request>(fields, data));
  }
  template <typename Request>
  std::unique_ptr<RawCall> Open() const {
    return client_.Open(MethodOf<Request>());
  }

  static std::string Naming(const api::Job& job) {
    return "job: '" + job.id() + "' ";
  }

  std::string Upload(const Data& data) const {
    return Must(Call<api::UploadDatasetRequest, api::Dataset>("", data)).id();
  }
  absl::StatusOr<api::Job> Start(
      const Data& data, const std::string& settings,
      const std::string& fields = "model: 'm'") const {
    return Call<api::StartJobRequest>(
        absl::StrFormat("dataset: '%s' settings { %s } %s",
                        data.empty() ? "" : Upload(data), settings, fields));
  }
  api::Job Get(const api::Job& job) const {
    return Must(Call<api::GetJobRequest>(Naming(job)));
  }
  absl::StatusOr<api::PublishJobResponse> Publish(
      const api::Job& job, const std::string& fields = "") const {
    return Call<api::PublishJobRequest, api::PublishJobResponse>(Naming(job) +
                                                                 fields);
  }

  // Watches it until it stops.
  api::Job Await(api::Job job) const {
    const auto call = Open<api::WatchJobRequest>();
    call->Write(Make<api::WatchJobRequest>(Naming(job)));
    call->CloseWrites();
    for (api::Job next; call->Read(next);) job = next;
    Must(call->Finish());
    return job;
  }

 private:
  template <typename Request>
  static std::string MethodOf() {
    const std::string name(Request::descriptor()->name());
    return "reflex.v1.Training/" + name.substr(0, name.rfind("Request"));
  }

  TestClient client_;
};

}  // namespace reflexd
