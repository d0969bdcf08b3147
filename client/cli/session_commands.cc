// `sessions` and `close`.

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "client/cli/connection.h"
#include "client/cli/output.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::cli {
namespace {

using Count = Arguments::Count;

class SessionsCommand : public Command {
 public:
  void Declare(Arguments& arguments) override { arguments.ModelName(model_); }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const auto all, ListAll(server));
    if (settings.json) {
      PrintJson(all);
      return absl::OkStatus();
    }
    Table table = {{"SESSION", "VERSION", "STEP", "IDLE"}};
    const bool owned = std::ranges::any_of(
        all.sessions(),
        [](const auto& session) { return !session.owner().empty(); });
    if (owned) table[0].emplace_back("OWNER");
    for (const reflex::v1::SessionInfo& session : all.sessions()) {
      const std::chrono::duration<double> idle(
          static_cast<double>(session.idle().seconds()) +
          session.idle().nanos() * 1e-9);
      table.push_back({session.session(), absl::StrCat(session.version()),
                       absl::StrCat(session.step()), TimeText(idle)});
      if (owned) table.back().push_back(session.owner());
    }
    PrintTable(table);
    return absl::OkStatus();
  }

 private:
  // Every page as one, sorted by id.
  absl::StatusOr<reflex::v1::ListSessionsResponse> ListAll(
      const Connection& server) const {
    reflex::v1::ListSessionsRequest request;
    request.set_model(model_);
    request.set_page_size(10'000);
    reflex::v1::ListSessionsResponse all;
    auto& sessions = *all.mutable_sessions();
    do {
      ASSIGN_OR_RETURN(const auto page,
                       server.Call<reflex::v1::ListSessionsResponse>(request));
      sessions.MergeFrom(page.sessions());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    std::sort(sessions.pointer_begin(), sessions.pointer_end(),
              [](const auto* a, const auto* b) {
                return a->session() < b->session();
              });
    return all;
  }

  std::string model_;
};

class CloseCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(model_);
    arguments.Sessions("SESSION", "The sessions; unknown ones are ignored",
                       Count::kAny, sessions_);
    arguments.Value("--owner", "TOKEN_NAME",
                    "Close that token's sessions: all of them, unless some are "
                    "named",
                    Count::kOptional, [this](const std::string& name) {
                      owner_ = name;
                      return CheckUtf8(name);
                    });
  }

  absl::Status Check() const override {
    if (!sessions_.empty() || owner_) return absl::OkStatus();
    return Invalid("name a SESSION to close, or give --owner");
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(uint64_t closed, Close(server, sessions_));
    // Those that were not stepped as one group may each be on another replica.
    for (size_t i = 1; i < sessions_.size() && closed < sessions_.size() &&
                       settings.routing_key.empty();
         ++i) {
      ASSIGN_OR_RETURN(const uint64_t more, Close(server, {sessions_[i]}));
      closed += more;
    }
    reflex::v1::CloseSessionsResponse response;
    response.set_closed(closed);
    if (settings.json) {
      PrintJson(response);
    } else if (sessions_.empty()) {
      absl::PrintF("closed %d\n", response.closed());
    } else {
      absl::PrintF("closed %d of %d\n", response.closed(), sessions_.size());
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<uint64_t> Close(const Connection& server,
                                 const std::vector<std::string>& group) const {
    reflex::v1::CloseSessionsRequest request;
    request.set_model(model_);
    for (const std::string& session : group) request.add_sessions(session);
    if (owner_) request.set_owner(*owner_);
    ASSIGN_OR_RETURN(const auto response,
                     server.RoutedBy(group.empty() ? "" : group.front())
                         .Call<reflex::v1::CloseSessionsResponse>(request));
    return response.closed();
  }

  std::string model_;
  std::vector<std::string> sessions_;
  std::optional<std::string> owner_;
};

}  // namespace

std::unique_ptr<Command> NewSessionsCommand() {
  return std::make_unique<SessionsCommand>();
}

std::unique_ptr<Command> NewCloseCommand() {
  return std::make_unique<CloseCommand>();
}

}  // namespace reflexd::cli
