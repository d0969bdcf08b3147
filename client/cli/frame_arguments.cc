#include "client/cli/frame_arguments.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "client/cli/values.h"
#include "core/base/file.h"
#include "core/base/status.h"

namespace reflexd::cli {

void FrameArguments::Declare(Arguments& arguments) {
  arguments.Flag("--bgr", "The pictures' ports take blue first", bgr_);
  arguments.Value(
      "--range", "BLACK,WHITE",
      "What a picture's 0 and 255 become, such as 0,1, unless its port is "
      "uint8",
      Arguments::Count::kOptional, [this](const std::string& text) {
        const auto ends = ParseValues(text);
        if (!ends.ok() || ends->size() != 1 || ends->front().values.size() != 2)
          return Invalid("give two numbers, such as 0,1 or 0,255");
        range_.emplace().set_black(ends->front().values[0]);
        range_->set_white(ends->front().values[1]);
        return absl::OkStatus();
      });
}

bool FrameArguments::Take(const std::string& word) {
  if (absl::StartsWith(word, "@")) {
    files_.emplace_back(empty() ? "" : files_.back().first, word.substr(1));
    return true;
  }
  const size_t at = word.find("=@");
  if (at == std::string::npos) return false;
  files_.emplace_back(word.substr(0, at), word.substr(at + 2));
  return true;
}

absl::Status FrameArguments::AddTo(
    reflex::v1::EvaluateStepRequest& request) const {
  constexpr int64_t kMaxFileBytes = 256 << 20;
  auto& all = *request.mutable_frames();
  for (const auto& [port, path] : files_) {
    RETURN_IF_ERROR(CheckUtf8(port));
    const auto found = std::find_if(
        all.begin(), all.end(),
        [&name = port](auto& each) { return each.name() == name; });
    reflex::v1::Frames& frames = found == all.end() ? *all.Add() : *found;
    frames.set_name(port);
    frames.set_bgr(bgr_);
    if (range_) *frames.mutable_range() = *range_;
    ASSIGN_OR_RETURN(*frames.add_files(), ReadFile(path, kMaxFileBytes));
  }
  return absl::OkStatus();
}

}  // namespace reflexd::cli
