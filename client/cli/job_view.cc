#include "client/cli/job_view.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <set>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/live_picture.h"
#include "client/cli/output.h"
#include "client/cli/text_plot.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using SteadyClock = std::chrono::steady_clock;

constexpr std::chrono::seconds kPlainLinePeriod(2);
constexpr std::chrono::seconds kRestartPatience(120);

std::atomic<bool> interrupted = false;

bool Learns(const api::Job& job) { return job.settings().has_learning(); }

// From 0 at the job's start to 1 at its end.
double PlaceOf(const api::Progress& past, const api::Job& job) {
  return static_cast<double>(past.step()) /
         static_cast<double>(
             std::max({job.total_steps(), job.progress().step(),
                       job.history().rbegin()->step(), uint64_t{1}}));
}

std::vector<std::string> ReturnCurve(const api::Job& job) {
  TextPlot plot{.legend = "return"};
  for (const api::Progress& past : job.history()) {
    if (past.has_mean_return())
      plot.points.push_back({PlaceOf(past, job), past.mean_return(), '*'});
  }
  return plot.points.size() < 2 ? std::vector<std::string>() : plot.Lines();
}

// The training loss as '*' and the validation loss as 'o', on a logarithmic
// scale unless a loss is not above 0.
std::vector<std::string> LossCurve(const api::Job& job) {
  if (job.history_size() < 2) return {};
  TextPlot plot{
      .logarithmic = true,
      .legend = job.progress().has_validation_loss() ? "o: valid." : "loss"};
  const auto add = [&](const api::Progress& past, double loss, char mark) {
    plot.points.push_back({PlaceOf(past, job), loss, mark});
  };
  for (const api::Progress& past : job.history()) {
    if (past.has_validation_loss()) add(past, past.validation_loss(), 'o');
  }
  for (const api::Progress& past : job.history()) add(past, past.loss(), '*');
  return plot.Lines();
}

std::vector<std::string> Curve(const api::Job& job) {
  return Learns(job) ? ReturnCurve(job) : LossCurve(job);
}

// The job's return, or its loss.
std::string ScoreText(const api::Job& job) {
  const api::Progress& progress = job.progress();
  if (Learns(job)) {
    return progress.has_mean_return()
               ? absl::StrFormat("return %.4g after %d episodes",
                                 progress.mean_return(), progress.episodes())
               : "no episode has ended";
  }
  std::string text = absl::StrFormat("loss %.6g", progress.loss());
  if (progress.has_validation_loss())
    absl::StrAppendFormat(&text, ", validation %.6g",
                          progress.validation_loss());
  return text;
}

std::string StepText(const api::Job& job) {
  std::string text = absl::StrCat("step ", job.progress().step());
  if (job.total_steps() > 0) absl::StrAppend(&text, " of ", job.total_steps());
  return text;
}

std::string RateText(const api::Job& job) {
  const api::Progress& progress = job.progress();
  if (Learns(job)) {
    std::string text =
        absl::StrFormat("%d updates, %.0f steps/s", progress.updates(),
                        progress.rows_per_second());
    if (progress.masked_steps() > 0)
      absl::StrAppend(&text, ", ", progress.masked_steps(), " steps masked");
    return text;
  }
  return absl::StrFormat("gradient norm %.3g, %.0f rows/s",
                         progress.gradient_norm(), progress.rows_per_second());
}

// Redraws a picture on standard error if that is a terminal, and otherwise
// prints a line now and then.
class JobDisplay {
 public:
  ~JobDisplay() { picture_.Draw({}); }

  void Show(const api::Job& job) {
    const api::Progress& progress = job.progress();
    if (Learns(job) && job.state() == api::JOB_STATE_RUNNING) Explain(job);
    if (progress.step() == 0) return;
    if (!picture_.on_terminal()) {
      if (SteadyClock::now() < next_line_) return;
      next_line_ = SteadyClock::now() + kPlainLinePeriod;
      absl::FPrintF(stderr, "%s: %s, %s\n", StepText(job), ScoreText(job),
                    RateText(job));
      return;
    }
    constexpr uint64_t kBar = 30;
    std::vector<std::string> lines = Curve(job);
    const uint64_t filled =
        job.total_steps() == 0 ? 0 : progress.step() * kBar / job.total_steps();
    lines.push_back(absl::StrFormat(
        "%s [%-*s] %s", Learns(job) ? "learning" : "training", kBar,
        std::string(std::min(filled, kBar), '#'), StepText(job)));
    lines.push_back(ScoreText(job) + ", " + RateText(job));
    picture_.Draw(lines);
  }

  void DropShownNotices(api::Job& job) const {
    auto& notices = *job.mutable_notices();
    notices.erase(std::remove_if(notices.begin(), notices.end(),
                                 [&](const std::string& notice) {
                                   return said_.contains(notice);
                                 }),
                  notices.end());
  }

 private:
  // Such a job waits for robots, so what it has to say cannot wait for its end.
  void Explain(const api::Job& job) {
    if (std::exchange(is_first_, false) && job.progress().step() == 0) {
      absl::FPrintF(stderr,
                    "%s takes the reports of sessions of %s that explore\n",
                    Printable(job.id()), Quote(job.model()));
    }
    for (const std::string& notice : job.notices()) {
      if (!said_.insert(notice).second) continue;
      picture_.Draw({});
      PrintNotice(notice);
    }
  }

  bool is_first_ = true;
  std::set<std::string> said_;
  LivePicture picture_{stderr};
  SteadyClock::time_point next_line_ = SteadyClock::now() + kPlainLinePeriod;
};

// Returns when the job has stopped, or at an interrupt.
absl::StatusOr<api::Job> Watch(Settings settings, const std::string& id) {
  // A live job may be silent.
  settings.patience = std::chrono::hours(24 * 365);
  JobDisplay display;
  api::WatchJobRequest request;
  request.set_job(id);
  api::Job job;
  SteadyClock::time_point heard;
  while (true) {
    bool connected = false;
    const auto server = Connection::Open(settings);
    const absl::Status status =
        !server.ok()
            ? server.status()
            : server->Stream<api::WatchJobRequest, api::Job>(
                  Connection::Resend::kNo, [&](client::Call& call) {
                    call.Write(request);
                    for (api::Job next; !interrupted && call.Read(next);) {
                      display.Show(job = next);
                      connected = true;
                    }
                    return interrupted ? absl::CancelledError()
                                       : absl::OkStatus();
                  });
    if (connected) heard = SteadyClock::now();
    if (interrupted ||
        (!job.id().empty() && job.state() != api::JOB_STATE_RUNNING)) {
      if (!settings.json) display.DropShownNotices(job);
      return job;
    }
    const bool may_be_restarting =
        status.ok() || absl::IsUnavailable(status) || absl::IsCancelled(status);
    if (job.id().empty() || !may_be_restarting ||
        SteadyClock::now() - heard > kRestartPatience) {
      return Within("job " + Quote(id), status);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
}

}  // namespace

std::string StateText(const api::Job& job) {
  return absl::AsciiStrToLower(
      absl::StripPrefix(api::JobState_Name(job.state()), "JOB_STATE_"));
}

std::string PublicationText(const api::Publication& made) {
  return absl::StrFormat("published step %d as version %d (%s)", made.step(),
                         made.version(),
                         made.active() ? "active" : "held, not active");
}

void PrintJob(const Settings& settings, const api::Job& job) {
  if (settings.json) return PrintJson(job);
  for (const std::string& line : Curve(job)) absl::PrintF("%s\n", line);
  absl::PrintF("%s of %s on %s: %s at %s, %s\n", Printable(job.id()),
               Quote(job.model()), Printable(job.device_description()),
               StateText(job), StepText(job), ScoreText(job));
  for (const api::Publication& made : job.published())
    absl::PrintF("%s\n", PublicationText(made));
  if (job.published().empty() && job.state() == api::JOB_STATE_SUCCEEDED) {
    absl::PrintF(
        "nothing that is served has changed; to publish it, run `reflexctl job "
        "publish %s`\n",
        Printable(job.id()));
  }
  PrintNotices(job.notices());
}

absl::Status FollowJob(const Settings& settings, const std::string& id,
                       OnInterrupt on_interrupt) {
  if (on_interrupt == OnInterrupt::kCancel) {
    std::signal(SIGINT, [](int) {
      interrupted = true;
      std::signal(SIGINT, SIG_DFL);
    });
  }
  ASSIGN_OR_RETURN(api::Job job, Watch(settings, id));
  if (interrupted &&
      (job.id().empty() || job.state() == api::JOB_STATE_RUNNING)) {
    api::CancelJobRequest request;
    request.set_request_id(RandomRequestId());
    request.set_job(id);
    ASSIGN_OR_RETURN(job, MakeChange<api::Job>(settings, request));
  }
  PrintJob(settings, job);
  if (job.state() == api::JOB_STATE_SUCCEEDED) {
    const bool unwanted =
        !job.published().empty() && !job.published().rbegin()->active() &&
        job.settings().has_publish() && !job.settings().publish().hold();
    if (!unwanted) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrFormat("version %1$d is stored but not active; to serve it, "
                        "run `reflexctl activate %2$s %1$d`",
                        job.published().rbegin()->version(), job.model()));
  }
  if (job.state() == api::JOB_STATE_DIVERGED)
    return absl::OutOfRangeError(job.error());
  return absl::AbortedError(absl::StrFormat(
      "%s; to go on from step %d, run `reflexctl job resume %s`",
      job.error().empty() ? "the job was cancelled" : job.error(),
      job.checkpoint_step(), id));
}

}  // namespace reflexd::cli
