#include "core/formats/checkpoint.h"

#include <new>

#include "core/base/file.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/detect.h"
#include "core/formats/interface.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/formats/replay.h"
#include "core/formats/rltools.h"
#include "core/formats/tree.h"
#include "core/onnx/import.h"

namespace reflexd {
namespace {

absl::StatusOr<Checkpoint> ReadOnnxCheckpoint(absl::string_view bytes,
                                              const OnnxOptions& options) {
  ASSIGN_OR_RETURN(OnnxImport model, ReadOnnx(bytes, options));
  Checkpoint checkpoint{.graph = std::move(model.graph),
                        .format = Format::kOnnx,
                        .notices = std::move(model.notices)};
  if (!model.example_inputs.empty()) {
    checkpoint.example = {std::move(model.example_inputs),
                          std::move(model.example_outputs)};
  }
  return checkpoint;
}

absl::StatusOr<Checkpoint> Read(absl::string_view bytes, Format format,
                                const ImportOptions& options) {
  if (format == Format::kRltoolsHdf5 || format == Format::kRltoolsTar) {
    ASSIGN_OR_RETURN(
        const std::unique_ptr<Tree> tree,
        format == Format::kRltoolsTar ? OpenTar(bytes) : OpenHdf5(bytes));
    return ReadRltools(*tree, format, options);
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   format == Format::kOnnx
                       ? ReadOnnxCheckpoint(bytes, options.onnx)
                   : format == Format::kJson ? ReadJson(bytes)
                                             : ReadNative(bytes));
  if (checkpoint.example) {
    ASSIGN_OR_RETURN(const Replay replay,
                     ReplayExample(checkpoint.graph, *checkpoint.example));
    RETURN_IF_ERROR(replay.Accept(checkpoint.notices));
  }
  return checkpoint;
}

absl::StatusOr<Checkpoint> Parse(absl::string_view bytes,
                                 const ImportOptions& options) {
  ASSIGN_OR_RETURN(Format format, DetectFormat(bytes));
  if (format == Format::kRltoolsTar && TarHoldsOnnx(bytes)) {
    format = Format::kOnnx;
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint, Read(bytes, format, options));
  RETURN_IF_ERROR(Interface::Of(checkpoint.graph).status());
  if (options.gru_fast_tanh && format != Format::kRltoolsHdf5 &&
      format != Format::kRltoolsTar) {
    checkpoint.notices.emplace_back(
        "The FAST_TANH import option was ignored: this format records it.");
  }
  if (options.td3_head && format != Format::kRltoolsTar) {
    checkpoint.notices.emplace_back(
        "The option td3-head was ignored: this format records it.");
  }
  if (!options.onnx.Settings().empty() && format != Format::kOnnx) {
    checkpoint.notices.emplace_back(
        "The ONNX import options were ignored: this is another format.");
  }
  return checkpoint;
}

}  // namespace

absl::string_view FormatName(Format format) {
  switch (format) {
    case Format::kNative:
      return "native";
    case Format::kJson:
      return "json";
    case Format::kRltoolsHdf5:
      return "rltools-hdf5";
    case Format::kRltoolsTar:
      return "rltools-tar";
    case Format::kOnnx:
      return "onnx";
  }
  return "unknown";
}

absl::StatusOr<Checkpoint> ParseCheckpoint(absl::string_view bytes,
                                           const ImportOptions& options) {
  try {
    return Parse(bytes, options);
  } catch (const std::bad_alloc&) {
    return Invalid("loading it needs more memory than is available");
  }
}

absl::StatusOr<std::string> ReadCheckpointFile(const std::string& path) {
  RETURN_IF_ERROR(Within(Quote(path), CheckIsNoLeRobotFolder(path)));
  ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, kMaxCheckpointBytes));
  RETURN_IF_ERROR(Within(Quote(path), CheckNeedsNoConverter(bytes, path)));
  ASSIGN_OR_RETURN(std::optional<std::string> bundle,
                   Within(Quote(path), BundleExternalData(path, bytes)));
  return bundle ? *std::move(bundle) : std::move(bytes);
}

absl::StatusOr<Checkpoint> LoadCheckpoint(const std::string& path,
                                          const ImportOptions& options) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadCheckpointFile(path));
  return Within(Quote(path), ParseCheckpoint(bytes, options));
}

}  // namespace reflexd
