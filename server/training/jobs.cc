#include "server/training/jobs.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <future>
#include <utility>

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/json.h"
#include "server/observe/audit.h"
#include "server/store/shared_store.h"
#include "server/training/job_record.h"

namespace reflexd {
namespace {

using google::protobuf::util::TimeUtil;

constexpr size_t kMaxSettingsBytes = 64 << 10;

// Gives `command` a callback, and waits for it.
template <typename Command>
absl::Status Await(Command command) {
  const auto result = std::make_shared<std::promise<absl::Status>>();
  command(
      [result](absl::Status status) { result->set_value(std::move(status)); });
  return result->get_future().get();
}

bool IsRunning(const std::shared_ptr<const api::Job>& job) {
  return job->state() == api::JOB_STATE_RUNNING;
}

void CollectLearning(const api::Progress& progress,
                     const MetricSink::Labels& labels, MetricSink& sink) {
  sink.AddGauge("reflexd_learning_episodes",
                "A running job's exploring episodes.", labels,
                static_cast<double>(progress.episodes()));
  sink.AddGauge("reflexd_learning_masked_steps",
                "Reported steps that a running job could not learn from.",
                labels, static_cast<double>(progress.masked_steps()));
  sink.AddGauge("reflexd_learning_updates", "A running job's optimizer steps.",
                labels, static_cast<double>(progress.updates()));
  if (!progress.has_mean_return()) return;
  sink.AddGauge("reflexd_learning_return",
                "The mean return of a running job's latest episodes.", labels,
                progress.mean_return());
}

// Then that version is the job's parent, so its first returns are the baseline.
bool DescribesActiveVersion(const api::StartJobRequest& request,
                            const ModelState& model) {
  const auto active = model.Find(0);
  return request.settings().has_learning() && active.ok() &&
         (*active)->record.revision() == 0 &&
         (*active)->record.uploaded_sha256() ==
             Sha256Hex(request.description());
}

}  // namespace

absl::Status Jobs::Load() {
  if (context_.store.shared() != nullptr) return Refresh();
  ASSIGN_OR_RETURN(const auto records, context_.store.ReadObjects(kJobKind));
  const MutexLock lock(mutex_);
  for (const auto& [id, bytes] : records) {
    stored::Job record;
    RETURN_IF_ERROR(ParseRecord(bytes, record));
    const Entry& entry =
        jobs_[id] = {std::make_shared<Job>(context_, make_learner_, record),
                     {record.request_id(), record.request_sha256()}};
    // One that cannot go on is marked as failed, and logged.
    if (!IsRunning(entry.job->report())) continue;
    if (record.job().settings().has_learning()) {
      // Its exploring sessions must find its weights at their first step.
      Await([&](Job::Done done) {
        entry.job->Resume({}, std::move(done));
      }).IgnoreError();
    } else {
      entry.job->Resume({}, [](const absl::Status&) {});
    }
  }
  return absl::OkStatus();
}

absl::Status Jobs::Refresh() {
  SharedStore* const store = context_.store.shared();
  if (store == nullptr) return absl::OkStatus();
  const MutexLock refreshing(refreshing_);
  std::map<std::string, Entry> known;
  {
    const MutexLock lock(mutex_);
    known = jobs_;
  }
  ASSIGN_OR_RETURN(const auto stamps, store->ReadStamps(kJobKind));
  for (const auto& [id, stored] : stamps) {
    const auto entry = known.extract(id);
    if (!entry || entry.mapped().stamp != stored.stamp)
      RETURN_IF_ERROR(Mirror(id, stored.stamp));
    if (entry && !stored.leased && IsRunning(entry.mapped().job->report()))
      entry.mapped().job->Adopt();
  }
  for (const auto& [id, deleted] : known) {
    api::Job last = *deleted.job->report();
    if (last.state() == api::JOB_STATE_RUNNING) {  // Someone may be watching.
      last.set_state(api::JOB_STATE_CANCELLED);
      deleted.job->Observe(last);
    }
    const MutexLock lock(mutex_);
    jobs_.erase(id);
  }
  return absl::OkStatus();
}

absl::Status Jobs::Mirror(const std::string& id, int64_t stamp) {
  const auto bytes = context_.store.ReadObject({kJobKind, id});
  if (absl::IsNotFound(bytes.status())) return absl::OkStatus();
  RETURN_IF_ERROR(bytes.status());
  stored::Job record;
  RETURN_IF_ERROR(ParseRecord(*bytes, record));
  const MutexLock lock(mutex_);
  if (id == starting_) return absl::OkStatus();
  Entry& entry = jobs_[id];
  if (entry.job == nullptr) {
    entry = {std::make_shared<Job>(context_, make_learner_, record),
             {record.request_id(), record.request_sha256()}};
  }
  if (entry.job->Observe(record.job())) entry.stamp = stamp;
  return absl::OkStatus();
}

absl::Status Jobs::Admitting(const std::function<absl::Status()>& task) {
  const MutexLock admitting(admitting_);
  SharedStore* const store = context_.store.shared();
  if (store == nullptr) return task();
  return store->Exclusively("jobs", [&] {
    RETURN_IF_ERROR(Refresh());
    return task();
  });
}

absl::StatusOr<std::shared_ptr<Job>> Jobs::Find(const std::string& id) {
  Refresh().IgnoreError();  // What is known here will have to do.
  const MutexLock lock(mutex_);
  const auto found = jobs_.find(id);
  if (found != jobs_.end()) return found->second.job;
  return absl::NotFoundError(absl::StrFormat(
      "there is no job %s; ListJobs or `reflexctl job list` names them",
      Quote(id)));
}

std::vector<std::shared_ptr<const api::Job>> Jobs::List() const {
  std::vector<std::shared_ptr<const api::Job>> reports;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, entry] : jobs_)
      reports.push_back(entry.job->report());
  }
  std::ranges::sort(reports, {}, [](const auto& job) {
    return TimeUtil::TimestampToMicroseconds(job->created());
  });
  return reports;
}

absl::Status Jobs::CheckRoomToRun(const std::string& model,
                                  const api::TrainingSettings& settings) const {
  const auto reports = List();
  for (const auto& job : reports) {
    if (!settings.has_learning() || !job->settings().has_learning() ||
        !IsRunning(job) || job->model() != model)
      continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "job %s is learning from the rewards of model %s, and its sessions can "
        "follow only one; wait for that job, or cancel it",
        Quote(job->id()), Quote(model)));
  }
  if (std::ranges::count_if(reports, IsRunning) < kMaxRunningJobs)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%d jobs are running, which is the limit; finish or cancel one",
      kMaxRunningJobs));
}

absl::StatusOr<std::string> Jobs::JobToForget() const {
  const auto reports = List();
  if (reports.size() < kMaxJobs) return "";
  for (const auto& job : reports) {
    if (job->state() == api::JOB_STATE_SUCCEEDED ||
        job->state() == api::JOB_STATE_DIVERGED)
      return job->id();
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the server keeps %d jobs that could be resumed; delete some", kMaxJobs));
}

absl::StatusOr<Graph> Jobs::StartingPoint(const api::StartJobRequest& request,
                                          stored::Job& record) const {
  RETURN_IF_ERROR(CheckModelName(request.model()));
  // One snapshot for both, so that no change falls between them.
  const auto state = context_.catalog.StateOrBlank(request.model());
  record.set_expected_version(state->record.active_version());
  record.set_operator_changes(state->record.operator_changes());
  const bool is_described = !request.description().empty();
  if (is_described && request.version() != 0)
    return Invalid("start from a version or from a description, not both");
  if (is_described && !DescribesActiveVersion(request, *state)) {
    ASSIGN_OR_RETURN(Checkpoint read, Within("the description",
                                             ReadJson(request.description())));
    return std::move(read.graph);
  }
  if (!state->exists()) {
    const absl::Status absent = context_.catalog.Find(request.model()).status();
    if (!absl::IsNotFound(absent)) RETURN_IF_ERROR(absent);
    return absl::NotFoundError(absl::StrFormat(
        "%s; upload it, or start from a description with --from",
        absent.message()));
  }
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  record.mutable_job()->set_parent_version(kept->loaded->number());
  return kept->revision->graph;
}

absl::Status Jobs::Start(const api::StartJobRequest& request,
                         const Job::Cancelled& cancelled, api::Job& response) {
  if (request.request_id().size() > 256 ||
      request.settings().ByteSizeLong() > kMaxSettingsBytes) {
    return Invalid("a request id may have 256 bytes, and the settings 64 KiB");
  }
  // Outside, since it may wait for this model, which other jobs need not.
  RETURN_IF_ERROR(context_.catalog.Refresh(request.model()));
  return Admitting([&] { return Admit(request, cancelled, response); });
}

absl::Status Jobs::Admit(const api::StartJobRequest& request,
                         const Job::Cancelled& cancelled, api::Job& response) {
  const RequestKey key = RequestKey::Of(request);
  if (const MutexLock lock(mutex_); !key.id.empty()) {
    for (const auto& [id, entry] : jobs_) {
      if (entry.request.id != key.id) continue;
      response = *entry.job->report();
      if (entry.request.sha256 == key.sha256) return absl::OkStatus();
      return RequestIdIsTaken(key.id);
    }
  }
  RETURN_IF_ERROR(CheckRoomToRun(request.model(), request.settings()));

  stored::Job record;
  record.set_owns_datasets(request.owns_datasets());
  record.set_started_by(ActingAs::Current().name);
  record.set_request_id(key.id);
  record.set_request_sha256(key.sha256);
  api::Job& described = *record.mutable_job();
  ASSIGN_OR_RETURN(Graph graph, StartingPoint(request, record));
  described.set_id(RandomId("job"));
  described.set_model(request.model());
  described.set_dataset(request.dataset());
  described.set_validation_dataset(request.validation_dataset());
  *described.mutable_settings() = request.settings();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  *described.mutable_created() =
      TimeUtil::NanosecondsToTimestamp(std::chrono::nanoseconds(now).count());
  if (!request.dataset().empty()) {
    ASSIGN_OR_RETURN(const api::Dataset dataset,
                     datasets_.Find(request.dataset()));
    described.set_data_sha256(dataset.sha256());
  }
  if (const auto model = context_.catalog.Find(request.model());
      model.ok() && request.settings().publish().every_steps() > 0 &&
      (*model)->record.settings().keep_versions() == 0) {
    AddNotice(described,
              "The model keeps every version in memory; set its "
              "keep-versions before a long job.");
  }
  ASSIGN_OR_RETURN(const std::string forgotten, JobToForget());
  const auto job = std::make_shared<Job>(context_, make_learner_, record);
  {
    const MutexLock lock(mutex_);
    starting_ = described.id();
  }
  const absl::Status started = Await([&](Job::Done done) {
    job->Start(std::move(graph), cancelled, std::move(done));
  });
  if (started.ok() && !forgotten.empty()) Delete(forgotten, {}).IgnoreError();
  response = *job->report();
  const MutexLock lock(mutex_);
  starting_.clear();
  if (started.ok()) jobs_[response.id()] = {job, key};
  return started;
}

absl::Status Jobs::Resume(const std::string& id, const RequestKey& key,
                          api::Job& response) {
  ASSIGN_OR_RETURN(const auto job, Find(id));
  RETURN_IF_ERROR(Admitting([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const bool applied, WasApplied(context_.store, key));
    if (applied) return absl::OkStatus();
    if (const auto report = job->report(); !IsRunning(report))
      RETURN_IF_ERROR(CheckRoomToRun(report->model(), report->settings()));
    return Await([&](Job::Done done) { job->Resume(key, std::move(done)); });
  }));
  response = *job->report();
  return absl::OkStatus();
}

absl::Status Jobs::Delete(const std::string& id, const RequestKey& key) {
  const auto job = Find(id);
  if (!job.ok()) {
    ASSIGN_OR_RETURN(const bool applied, WasApplied(context_.store, key));
    return applied ? absl::OkStatus() : job.status();
  }
  RETURN_IF_ERROR(
      Await([&](Job::Done done) { (*job)->Delete(key, std::move(done)); }));
  const MutexLock lock(mutex_);
  jobs_.erase(id);
  return absl::OkStatus();
}

absl::Status Jobs::DeleteDataset(const std::string& id, const RequestKey& key) {
  return Admitting([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const bool applied, WasApplied(context_.store, key));
    if (applied) return absl::OkStatus();
    RETURN_IF_ERROR(datasets_.Find(id).status());
    for (const auto& job : List()) {
      if (!IsRunning(job) ||
          (job->dataset() != id && job->validation_dataset() != id))
        continue;
      return absl::FailedPreconditionError(absl::StrFormat(
          "job %s is using it; wait for that, or cancel it", Quote(job->id())));
    }
    return datasets_.Remove(id, key);
  });
}

void Jobs::Collect(MetricSink& sink) const {
  std::map<api::JobState, int> counts;
  for (const auto& job : List()) {
    ++counts[job->state()];
    if (!IsRunning(job)) continue;
    const MetricSink::Labels labels = {{"model", job->model()},
                                       {"job_id", job->id()}};
    const api::Progress& progress = job->progress();
    sink.AddGauge("reflexd_training_step", "A running job's steps.", labels,
                  static_cast<double>(progress.step()));
    sink.AddGauge("reflexd_training_loss", "A running job's latest loss.",
                  labels, progress.loss());
    sink.AddGauge("reflexd_training_rows_per_second", "A running job's rate.",
                  labels, progress.rows_per_second());
    if (job->settings().has_learning()) CollectLearning(progress, labels, sink);
  }
  for (const api::JobState state :
       {api::JOB_STATE_RUNNING, api::JOB_STATE_SUCCEEDED,
        api::JOB_STATE_CANCELLED, api::JOB_STATE_FAILED,
        api::JOB_STATE_DIVERGED}) {
    sink.AddGauge("reflexd_training_jobs", "The jobs that are kept.",
                  {{"state", JobStateName(state)}}, counts[state]);
  }
}

}  // namespace reflexd
