// `top`.

#include <sys/ioctl.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "client/cli/live_picture.h"
#include "client/cli/top_view.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

// Lines that have scrolled away could not be drawn over.
void CutToTerminal(std::vector<std::string>& lines) {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 1)
    lines.resize(std::min<size_t>(lines.size(), size.ws_row - 1));
}

class TopCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.Text("NAME", "", "The model (default: all)", model_);
    arguments.Duration("--interval", "From one picture to the next", interval_);
    arguments.Duration("--window", "How far back the versions' outcomes go",
                       window_);
    arguments.Integer("--robots", "The most robots to list", robots_);
    arguments.Value("-n,--count", "N",
                    "Stop after this many pictures; 0 for never (default: 0 on "
                    "a terminal, and otherwise 1)",
                    Arguments::Count::kOptional, NumberInto(count_));
  }

  absl::Status Check() const override {
    if (interval_ < std::chrono::milliseconds(100))
      return Invalid("--interval must be 100ms or more");
    if (window_.count() == 0) return Invalid("--window must be above zero");
    if (robots_ < 0) return Invalid("--robots must be 0 or more");
    return absl::OkStatus();
  }

  absl::Status Run(const Settings& settings) override {
    const bool redraws = picture_.on_terminal() && !settings.json;
    const uint64_t count = count_.value_or(redraws ? 0 : 1);
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(TopReading before,
                     TopReading::Take(server, model_, window_));
    for (uint64_t shown = 0; count == 0 || shown < count; ++shown) {
      std::this_thread::sleep_for(interval_);
      auto now = TopReading::Take(server, model_, window_);
      // Whoever watches wants to see the server come back from a restart.
      if (!now.ok() && redraws && count == 0) {
        picture_.Draw({Printable(now.status().message())});
        continue;
      }
      RETURN_IF_ERROR(now.status());
      Show(TopFigures(before, *now, robots_), settings.json, shown == 0);
      if (std::fflush(stdout) != 0) break;
      before = *std::move(now);
    }
    return absl::OkStatus();
  }

 private:
  void Show(const Json& figures, bool json, bool is_first) {
    if (json) {
      absl::PrintF("%s\n", figures.dump(-1, ' ', /*ensure_ascii=*/true,
                                        Json::error_handler_t::replace));
      return;
    }
    std::vector<std::string> lines = TopLines(figures);
    if (picture_.on_terminal()) {
      CutToTerminal(lines);
      return picture_.Draw(lines);
    }
    if (!is_first) absl::PrintF("\n");
    for (const std::string& line : lines) absl::PrintF("%s\n", line);
  }

  std::string model_;
  std::chrono::nanoseconds interval_ = std::chrono::seconds(1);
  std::chrono::nanoseconds window_ = std::chrono::minutes(5);
  int robots_ = 20;
  std::optional<uint64_t> count_;
  LivePicture picture_{stdout};
};

}  // namespace

std::unique_ptr<Command> NewTopCommand() {
  return std::make_unique<TopCommand>();
}

}  // namespace reflexd::cli
