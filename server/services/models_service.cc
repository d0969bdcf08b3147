// Every method of Models may wait for the disk, so none runs on the thread
// that carries robots' steps.

#include "core/base/status.h"
#include "server/lifecycle/download.h"
#include "server/lifecycle/normalization.h"
#include "server/lifecycle/saved_sessions.h"
#include "server/lifecycle/upload.h"
#include "server/lifecycle/versions.h"
#include "server/services/analysis_handler.h"
#include "server/services/convert.h"
#include "server/services/describe.h"
#include "server/services/pooled_handlers.h"
#include "server/services/services.h"
#include "server/transport/router.h"

namespace reflexd {
namespace {

template <typename Request, typename Response>
class UnaryHandler final : public Handler {
 public:
  using Function = absl::Status (*)(Catalog&, const Request&, Response&);
  UnaryHandler(Catalog& catalog, WorkQueue& queue, Function function)
      : catalog_(catalog), queue_(queue), function_(function) {}

  Message& request() override { return request_; }
  void OnRequest(Call& call) override {
    PostCall(queue_, call, [this, &call] {
      call.ReplyOrFinish(function_(catalog_, request_, response_), response_);
    });
  }

 private:
  Catalog& catalog_;
  WorkQueue& queue_;
  Function function_;
  Request request_;
  Response response_;
};

// Feeds a client's stream to a Sink, such as Upload.
template <typename Sink, typename Request, typename Response>
class SinkHandler final : public Handler {
 public:
  SinkHandler(Catalog& catalog, WorkQueue& queue, WorkQueue& finishing)
      : queue_(queue), finishing_(finishing), sink_(std::in_place, catalog) {}

  Message& request() override { return request_; }

  void OnRequest(Call& call) override {
    PostCall(queue_, call, [this, &call] {
      absl::Status status = sink_->Add(request_);
      status.ok() ? call.Read() : call.Finish(std::move(status));
    });
  }

  void OnRequestsEnd(Call& call) override {
    PostCall(finishing_, call, [this, &call] {
      const absl::Status status =
          sink_->Finish(response_, [&call] { return call.cancelled(); });
      sink_.reset();  // Freeing a large one takes a while too.
      call.ReplyOrFinish(status, response_);
    });
  }

 private:
  WorkQueue& queue_;
  WorkQueue& finishing_;
  std::optional<Sink> sink_;
  Request request_;
  Response response_;
};

absl::Status UpdateNormalizationRpc(
    Catalog& catalog, const api::UpdateNormalizationRequest& request,
    api::Normalization& response) {
  std::vector<float> decoded;
  ASSIGN_OR_RETURN(const InputTensor samples,
                   ViewTensor(request.samples(), decoded));
  return UpdateNormalization(catalog, request, samples, response);
}

struct Registrar {
  Router& router;
  Catalog& catalog;

  template <typename H, typename... Arguments>
  void Add(const std::string& method, Arguments... arguments) const {
    router.Add("reflex.v1.Models." + method,
               [&catalog = catalog, arguments...] {
                 return std::make_unique<H>(catalog, arguments...);
               });
  }

  template <typename Request, typename Response>
  void Unary(const std::string& method, WorkQueue& queue,
             absl::Status (*function)(Catalog&, const Request&,
                                      Response&)) const {
    Add<UnaryHandler<Request, Response>>(method, std::ref(queue), function);
  }
};

}  // namespace

void AddModelsService(Router& router, Catalog& catalog,
                      ModelsThreads& threads) {
  const Registrar add{router, catalog};
  add.Unary("GetModel", threads.reading, GetModel);
  add.Unary("ListModels", threads.reading, ListModels);
  add.Unary("ListSessions", threads.reading, ListSessions);
  add.Unary("GetNormalization", threads.reading, GetNormalization);
  add.Add<AnalysisHandler>("AnalyzeModel", std::ref(threads.analyzing));

  add.Unary("UpdateModel", threads.changing, UpdateModel);
  add.Unary("DeleteModel", threads.changing, DeleteModel);
  add.Unary("ActivateVersion", threads.changing, ActivateVersion);
  add.Unary("SetCanary", threads.changing, SetCanary);
  add.Unary("RevokeVersion", threads.changing, RevokeVersion);
  add.Unary("UpdateNormalization", threads.changing, UpdateNormalizationRpc);
  add.Unary("RollbackNormalization", threads.changing, RollbackNormalization);
  add.Unary("FreezeNormalization", threads.changing, FreezeNormalization);

  const auto transferring = std::ref(threads.transferring);
  const auto importing = std::ref(threads.importing);
  add.Add<SinkHandler<Upload, api::UploadCheckpointRequest,
                      api::UploadCheckpointResponse>>("UploadCheckpoint",
                                                      transferring, importing);
  add.Add<SinkHandler<SessionImport, api::ImportSessionsRequest,
                      api::ImportSessionsResponse>>("ImportSessions",
                                                    transferring, importing);
  add.Add<SourceHandler<Download, api::DownloadCheckpointRequest,
                        api::DownloadCheckpointResponse>>("DownloadCheckpoint",
                                                          transferring);
  add.Add<SourceHandler<SessionExport, api::ExportSessionsRequest,
                        api::ExportSessionsResponse>>("ExportSessions",
                                                      transferring);
}

}  // namespace reflexd
