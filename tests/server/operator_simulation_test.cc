// An operator beside jobs that publish every step, on a server that restarts
// and crashes. The operator also acts in the middle of a publication.

#include <cstdlib>
#include <future>
#include <map>
#include <tuple>

#include "core/base/random.h"
#include "core/base/sha256.h"
#include "server/lifecycle/rollout_changes.h"
#include "server/lifecycle/start_up.h"
#include "server/lifecycle/upload.h"
#include "server/lifecycle/versions.h"
#include "server/observe/audit.h"
#include "server/training/jobs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

// A real store, with a hook and a way to lose all writes from some moment on.
class InterruptedStore final : public Store {
 public:
  // Runs once, after a job has begun to publish and before it commits.
  std::function<void()> during_publication;
  // The writes that succeed before the crash. Negative for all.
  std::atomic<int64_t> writes_left = -1;

  absl::Status Update(const std::string& model,
                      const Decision& decide) override {
    RETURN_IF_ERROR(CountWrite());
    return real_->Update(model, decide);
  }
  absl::Status PutObject(const ObjectKey& key, const std::string& record,
                         absl::Span<const absl::string_view> parts,
                         const std::optional<Receipt>& receipt) override {
    RETURN_IF_ERROR(CountWrite());
    return real_->PutObject(key, record, parts, receipt);
  }
  absl::Status RemoveObject(const ObjectKey& key,
                            const std::optional<Receipt>& receipt) override {
    RETURN_IF_ERROR(CountWrite());
    return real_->RemoveObject(key, receipt);
  }
  absl::StatusOr<std::string> ReadObjectChunk(const ObjectKey& key,
                                              int64_t index) override {
    if (during_publication) std::exchange(during_publication, nullptr)();
    return real_->ReadObjectChunk(key, index);
  }

  absl::StatusOr<std::map<std::string, StoredModel>> ReadModels(
      const std::string& only) override {
    return real_->ReadModels(only);
  }
  absl::StatusOr<std::string> ReadChunk(const std::string& model,
                                        uint64_t version,
                                        int64_t index) override {
    return real_->ReadChunk(model, version, index);
  }
  absl::StatusOr<std::string> ReadRevision(const std::string& model,
                                           uint64_t version,
                                           uint64_t revision) override {
    return real_->ReadRevision(model, version, revision);
  }
  absl::StatusOr<std::string> ReadReceipt(const std::string& id) override {
    return real_->ReadReceipt(id);
  }
  absl::StatusOr<std::map<std::string, std::string>> ReadObjects(
      absl::string_view kind) override {
    return real_->ReadObjects(kind);
  }
  absl::StatusOr<std::string> ReadObject(const ObjectKey& key) override {
    return real_->ReadObject(key);
  }
  absl::Status SaveSessions(const SessionChunks& next) override {
    return real_->SaveSessions(next);
  }
  absl::Status ResumeSessions(const SessionVisitor& visit) override {
    return real_->ResumeSessions(visit);
  }

 private:
  absl::Status CountWrite() {
    if (writes_left == 0) return absl::InternalError("the server has crashed");
    if (writes_left > 0) --writes_left;
    return absl::OkStatus();
  }

  const std::unique_ptr<Store> real_ = Must(OpenSqliteStore(""));
};

// Takes a step for each batch without any arithmetic, and doubts every fifth.
class CountingLearner final : public Learner {
 public:
  static bool Doubts(uint64_t step) { return step % 5 == 0; }

  CountingLearner(stored::Job& record, Graph policy)
      : record_(record), policy_(std::move(policy)) {}

  uint64_t steps() const override { return record_.job().progress().step(); }
  bool waits_for_data() const override { return true; }
  absl::Status Train(uint64_t /*last*/) override { return absl::OkStatus(); }
  absl::StatusOr<Update> Accept(absl::Span<const InputTensor>) override {
    return Update([this] {
      record_.mutable_job()->mutable_progress()->set_step(steps() + 1);
      return 0.0;
    });
  }
  absl::Status Flush() override { return absl::OkStatus(); }
  absl::StatusOr<JobCheckpoint> Snapshot() override {
    return JobCheckpoint{policy_, {}, record_};
  }
  absl::StatusOr<std::string> ReasonToHold() override {
    return Doubts(steps()) ? "it is in doubt" : "";
  }

 private:
  stored::Job& record_;
  const Graph policy_;
};

class OperatorSimulation {
 public:
  // Unless the operator `is_known`, the server takes the changes for its own.
  OperatorSimulation(uint64_t seed, bool is_known)
      : random_(seed), is_known_(is_known) {
    flags_.file = files_.Write("policy.json", NewFile());
    flags_.settings.set_keep_versions(2);
    Boot();
    chosen_ = Served();
  }

  void Operate() {
    const int64_t dice = random_.Below(100);
    SimulatedJob& job = jobs_[random_.Below(jobs_.size())];
    if (dice < 15) {
      Intervene();
    } else if (dice < 30) {
      Tend();
    } else if (dice < 33) {
      Restart();
    } else if (dice < 50 || job.id.empty()) {
      Replace(job);
    } else {
      Feed(job, /*interrupted=*/dice < 60, /*crashes=*/dice >= 96);
    }
    if (Served() == chosen_) return;
    ++seen["undone change"];
    chosen_ = Served();
  }

  std::map<std::string, int64_t> seen;

 private:
  // The active version, the canary, whether the statistics are frozen, and a
  // setting. All are zero for a deleted model.
  using Choice = std::tuple<uint64_t, uint64_t, bool, uint32_t>;

  struct SimulatedJob {
    std::string id;
    bool overruled = false;  // Whether the operator has acted since its start.
  };

  struct Server {
    Server(Store& store, Devices& devices)
        : catalog({.max_model_bytes = int64_t{1} << 30}, store, devices,
                  dispatcher),
          jobs(catalog, store, devices, 1 << 20,
               [](const TrainingContext&, stored::Job& record,
                  const JobCheckpoint& start) {
                 return std::make_unique<CountingLearner>(record, start.policy);
               }) {}

    const Clock clock{};
    Dispatcher dispatcher{{}, clock};
    Catalog catalog;
    Jobs jobs;
  };

  static absl::Status Wait(const std::function<void(Job::Done)>& command) {
    const auto result = std::make_shared<std::promise<absl::Status>>();
    command([result](absl::Status status) { result->set_value(status); });
    return result->get_future().get();
  }

  std::string NewFile() {
    return absl::StrFormat(
        R"({"inputs": [{"shape": [1]}], "seed": %d,
            "layers": [{"type": "dense", "out": 1}]})",
        random_.Below(1 << 30));
  }

  std::shared_ptr<const ModelState> Model() const {
    return server_->catalog.StateOrBlank("m");
  }

  Choice Served() const {
    const auto model = Model();
    if (!model->exists()) return {};
    return {model->record.active_version(), model->record.canary_version(),
            Must(model->Find(0))->record.frozen(),
            model->record.settings().keep_versions()};
  }

  void Boot() {
    server_ = nullptr;
    store_.writes_left = -1;
    server_ = std::make_unique<Server>(store_, *devices_);
    Must(StartModels(server_->catalog, store_, *devices_, {{"m", flags_}}));
    Must(server_->jobs.Load());
    for (const SimulatedJob& job : jobs_) {
      if (job.id.empty()) continue;
      // Any command waits for what the job had left to do. This one is refused.
      const auto found = Must(server_->jobs.Find(job.id));
      Wait([&](Job::Done done) {
        found->Cancel({.id = std::string(1000, 'x')}, std::move(done));
      }).IgnoreError();
    }
  }

  void Restart() {
    const bool new_file = random_.Below(4) == 0;
    if (new_file) files_.Write("policy.json", NewFile());
    Boot();
    ++seen[new_file ? "start with a new file" : "start with the same file"];
    if (new_file) NoteDecision();
  }

  void NoteDecision() {
    chosen_ = Served();
    for (SimulatedJob& job : jobs_) job.overruled = true;
  }

  void Tend() {
    if (Model()->exists()) Must(EnforceRetention(server_->catalog, *Model()));
  }

  void Intervene() {
    const ActingAs author({.name = "operator", .is_person = is_known_});
    Catalog& catalog = server_->catalog;
    const auto model = Model();
    const uint64_t version =
        model->exists() ? std::next(model->versions.begin(),
                                    random_.Below(model->versions.size()))
                              ->first
                        : 0;
    const auto call =
        [&]<typename Request, typename Response>(
            absl::Status (*method)(Catalog&, const Request&, Response&),
            Request request) {
          request.set_model("m");
          request.set_version(version);
          Response response;
          return method(catalog, request, response);
        };
    absl::Status status;
    switch (model->exists() ? random_.Below(7) : 0) {
      case 0: {
        const std::string file = NewFile();
        api::UploadCheckpointRequest header;
        header.set_model("m");
        header.set_sha256(Sha256Hex(file));
        header.set_hold(random_.Below(2) == 0);
        header.mutable_settings()->set_keep_versions(3);
        api::UploadCheckpointResponse response;
        status = AddVersion(catalog, *devices_, header, file, {}, response,
                            [](Edit&) { return absl::OkStatus(); });
        break;
      }
      case 1:
      case 2:
        status = call(ActivateVersion, api::ActivateVersionRequest());
        break;
      case 3: {
        api::SetCanaryRequest request;
        request.set_share(0.5);
        status = call(SetCanary, request);
        break;
      }
      case 4: {
        api::RevokeVersionRequest request;
        request.set_undo(Must(model->Find(version))->record.revoked());
        status = call(RevokeVersion, request);
        break;
      }
      case 5: {
        api::UpdateModelResponse unused;
        status = catalog.Change("m", {}, unused, [](Edit& edit) {
          stored::Version& active = Must(edit.Change(0))->record;
          active.set_frozen(!active.frozen());
          return absl::OkStatus();
        });
        break;
      }
      default: {
        api::DeleteModelRequest request;
        request.set_model("m");
        api::DeleteModelResponse response;
        status = DeleteModel(catalog, server_->dispatcher, request, response);
      }
    }
    if (!status.ok()) return;
    ++seen["operator's change"];
    NoteDecision();
  }

  void Replace(SimulatedJob& job) {
    Jobs& jobs = server_->jobs;
    if (!job.id.empty()) {
      const auto old = Must(jobs.Find(job.id));
      Wait([&](Job::Done done) {
        old->Cancel({}, std::move(done));
      }).IgnoreError();
      Must(jobs.Delete(job.id, {}));
    }
    api::StartJobRequest request;
    request.set_model("m");
    if (!Model()->exists()) request.set_description(NewFile());
    request.mutable_settings()->set_checkpoint_every(1);
    request.mutable_settings()->mutable_publish()->set_every_steps(1);
    api::Job started;
    Must(jobs.Start(request, nullptr, started));
    job = {started.id()};
  }

  void Feed(SimulatedJob& job, bool interrupted, bool crashes) {
    const uint64_t newest = Model()->record.last_version();
    if (interrupted) {
      store_.during_publication = [this] {
        ++seen["change during a publication"];
        Intervene();
      };
    }
    // Before the checkpoint, between it and its version, or after both.
    if (crashes) store_.writes_left = random_.Below(3);
    api::FeedJobResponse response;
    const absl::Status status = Wait([&](Job::Done done) {
      Must(server_->jobs.Find(job.id))->Feed({}, response, std::move(done));
    });
    store_.during_publication = nullptr;
    if (crashes) {
      ++seen["crash"];
      Boot();
    }
    const auto model = Model();
    const uint64_t made = model->record.last_version();
    const auto kept = model->versions.find(made);
    if (made == newest || kept == model->versions.end() ||
        kept->second->record.provenance().job() != job.id) {
      if (status.ok()) ++seen["missing version"];
      return;
    }
    if (!interrupted && made > newest + 1) ++seen["repeated version"];
    const uint64_t step = kept->second->record.provenance().progress().step();
    const bool is_first = chosen_ == Choice();
    const bool has_canary = std::get<1>(chosen_) != 0;
    if (job.overruled || has_canary ||
        (CountingLearner::Doubts(step) && !is_first)) {
      ++seen["held version"];
      return;
    }
    ++seen[model->record.active_version() == made ? "active version"
                                                  : "version held in vain"];
    std::get<0>(chosen_) = model->record.active_version();
    if (is_first) {
      // It made the model, which gets the flag's setting at the next start.
      const ActingAs author({.name = "operator", .is_person = true});
      api::UpdateModelRequest request;
      request.set_model("m");
      request.mutable_settings()->set_keep_versions(3);
      api::UpdateModelResponse updated;
      Must(UpdateModel(server_->catalog, *devices_, request, updated));
      std::get<3>(chosen_) = 3;
    }
  }

  Random random_;
  const bool is_known_;
  const TempDir files_;
  ModelFlags flags_;
  const std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  InterruptedStore store_;
  std::array<SimulatedJob, 2> jobs_;
  Choice chosen_;  // What must be served.
  std::unique_ptr<Server> server_;
};

TEST(OperatorSimulation, NoChangeIsUndone) {
  const char* asked = std::getenv("REFLEXD_SIMULATED_OPERATIONS");
  const int64_t operations = asked == nullptr ? 2000 : std::atoll(asked);
  OperatorSimulation simulation(/*seed=*/operations, /*is_known=*/true);
  for (int64_t i = 0; i < operations; ++i) simulation.Operate();
  for (const char* fault : {"undone change", "missing version",
                            "repeated version", "version held in vain"}) {
    EXPECT_FALSE(simulation.seen.contains(fault)) << fault;
  }
  for (const char* event :
       {"active version", "change during a publication", "crash",
        "held version", "operator's change", "start with a new file",
        "start with the same file"}) {
    EXPECT_GT(simulation.seen[event], 0) << event;
  }
  for (const auto& [event, count] : simulation.seen)
    absl::PrintF("%s: %d\n", event, count);
}

TEST(OperatorSimulation, NoticesAServerThatCountsNoChanges) {
  OperatorSimulation simulation(/*seed=*/1, /*is_known=*/false);
  for (int i = 0; i < 300; ++i) simulation.Operate();
  EXPECT_GT(simulation.seen["undone change"], 0);
}

}  // namespace
}  // namespace reflexd
