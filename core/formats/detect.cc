#include "core/formats/detect.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/onnx/import.h"

namespace reflexd {
namespace {

constexpr size_t kInspectedBytes = 4096;
constexpr absl::string_view kHdf5Signature = "\x89HDF\r\n\x1a\n";
// The pickled number with which torch.save began a file before PyTorch 1.6.
constexpr absl::string_view kLegacyTorchSignature = "\x80\x02\x8a\x0a\x6c\xfc";
constexpr char kFormats[] =
    "Reflexd reads its native file, a JSON model description, ONNX, and "
    "RLtools checkpoints as HDF5 or tar";

bool HasAt(absl::string_view bytes, size_t offset, absl::string_view mark) {
  return offset <= bytes.size() && absl::StartsWith(bytes.substr(offset), mark);
}

// A header length below 4 GiB, and then the header's first character.
bool IsSafetensors(absl::string_view bytes) {
  return HasAt(bytes, 4, {"\0\0\0\0{", 5});
}

bool IsWideText(absl::string_view bytes) {
  return HasAt(bytes, 0, "\xff\xfe") || HasAt(bytes, 0, "\xfe\xff") ||
         HasAt(bytes, 0, {"{\0", 2}) || HasAt(bytes, 0, {"\0{", 2});
}

bool IsZip(absl::string_view bytes) { return HasAt(bytes, 0, "PK\x03\x04"); }

// Which of the files that reflexd-convert reads this is, or null. A zip names
// its first member at its start, and lists all of them at its end.
const char* PyTorchKind(absl::string_view bytes) {
  if (HasAt(bytes, 0, kLegacyTorchSignature)) return "a PyTorch checkpoint";
  const absl::string_view head = bytes.substr(0, kInspectedBytes);
  const absl::string_view tail = bytes.substr(bytes.size() - head.size());
  const auto names = [&](const char* part) {
    return absl::StrContains(head, part) || absl::StrContains(tail, part);
  };
  if (!IsZip(bytes) || names(".onnx")) return nullptr;
  if (names("_stable_baselines3_version")) return "a Stable-Baselines3 model";
  if (names("/archive_format") || names("/data/weights/") ||
      names("serialized_exported_program")) {
    return "a PyTorch program from torch.export";
  }
  if (names("/constants.pkl")) return "a TorchScript module from PyTorch";
  return names(".pkl") || names(".pth") ? "a PyTorch checkpoint" : nullptr;
}

std::string ShellWord(absl::string_view path) {
  const bool plain = std::ranges::all_of(path, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("/._-+", c);
  });
  if (plain) return std::string(path);
  return "'" + absl::StrReplaceAll(Printable(path), {{"'", "'\\''"}}) + "'";
}

bool IsPickle(absl::string_view bytes) {
  return bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 &&
         bytes[1] <= 5;
}

absl::Status Foreign(const char* what) {
  return Invalid("it is %s; %s", what, kFormats);
}

absl::Status RefuseBinary(absl::string_view head) {
  if (absl::StartsWith(kHdf5Signature, head)) {
    return Invalid("it is a truncated HDF5 file; copy it again");
  }
  if (HasAt(head, 0, "\x89HDF")) {
    return Invalid(
        "it is an HDF5 file whose line endings were converted; copy it again "
        "as binary");
  }
  if (IsPickle(head)) {
    return Foreign("a Python pickle, which can run code and is never loaded");
  }
  if (HasAt(head, 0, "\x28\xb5\x2f\xfd") || HasAt(head, 0, "\xfd\x37zXZ") ||
      HasAt(head, 0, "BZh")) {
    return Invalid("it is compressed with zstd, xz or bzip2; unpack it first");
  }
  if (HasAt(head, 0, "\x93NUMPY")) return Foreign("a NumPy array, not a model");
  if (IsWideText(head)) {
    return Invalid("it is text in UTF-16 or UTF-32; save it as UTF-8");
  }
  return Invalid(
      "it is truncated or of an unknown format (it starts with %s); %s",
      Quote(head.substr(0, 16)), kFormats);
}

}  // namespace

absl::Status CheckNeedsNoConverter(absl::string_view bytes,
                                   absl::string_view path) {
  const char* kind = PyTorchKind(bytes);
  // A native file starts with a length, which may look like anything.
  if (kind == nullptr || IsSafetensors(bytes)) return absl::OkStatus();
  return Invalid(
      "it is %s, whose pickles Reflexd never loads; run `reflexd-convert %s -o "
      "policy.onnx` and use that file (the Python client's extra 'convert' "
      "provides the command; see the manual's page on installing)",
      kind, ShellWord(path));
}

absl::Status CheckIsNoLeRobotFolder(const std::string& path) {
  const auto has = [&](const char* name) {
    return !path.empty() && access((path + name).c_str(), F_OK) == 0;
  };
  if (!has("/config.json") && !has("/model.safetensors") &&
      !has("/pretrained_model")) {
    return absl::OkStatus();
  }
  return Invalid(
      "it is a LeRobot policy, whose folder holds no graph; run "
      "`reflexd-convert %s -o policy.onnx` and use that file (`pip install "
      "'reflexd[lerobot]'` provides the command)",
      ShellWord(path));
}

absl::StatusOr<Format> DetectFormat(absl::string_view bytes) {
  if (std::ssize(bytes) > kMaxCheckpointBytes) {
    return Invalid("it is larger than the limit of %s",
                   FormatBytes(kMaxCheckpointBytes));
  }
  if (HasAt(bytes, 0, kHdf5Signature)) return Format::kRltoolsHdf5;
  if (IsSafetensors(bytes)) return Format::kNative;
  if (IsOnnxModel(bytes)) return Format::kOnnx;
  // The name field before the mark is padded with zeros, which no text has.
  if (HasAt(bytes, 257, "ustar") && bytes.find('\0') < 257) {
    return Format::kRltoolsTar;
  }
  RETURN_IF_ERROR(CheckNeedsNoConverter(bytes, "FILE"));
  if (HasAt(bytes, 0, "\x1f\x8b") || IsZip(bytes)) return Format::kOnnx;

  const absl::string_view text = absl::StripLeadingAsciiWhitespace(
                                     absl::StripPrefix(bytes, "\xef\xbb\xbf"))
                                     .substr(0, kInspectedBytes);
  if (text.empty()) {
    return Invalid(
        "the file is empty; check the copy or download that made it");
  }
  if (HasAt(text, 0, "{") && !IsWideText(text)) return Format::kJson;
  if (HasAt(text, 0, "version https://git-lfs")) {
    return Invalid(
        "it is a Git LFS pointer, not the model; run 'git lfs pull' to fetch "
        "the real file");
  }
  if (absl::StrContains(text, "#include <rl_tools") ||
      absl::StrContains(text, "namespace rl_tools")) {
    return Invalid(
        "it is RLtools' C++ export (checkpoint.h); use the checkpoint.h5 or "
        "checkpoint.tar that was saved with it");
  }
  if (HasAt(text, 0, "//") || HasAt(text, 0, "/*") || HasAt(text, 0, "[")) {
    return Format::kJson;
  }
  if (HasAt(text, 0, "<")) {
    return Invalid(
        "it is an HTML or XML page, not a model; download the raw file, not "
        "the page that shows it");
  }
  return RefuseBinary(bytes.substr(0, kInspectedBytes));
}

}  // namespace reflexd
