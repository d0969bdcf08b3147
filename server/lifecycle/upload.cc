#include "server/lifecycle/upload.h"

#include <ctime>
#include <utility>

#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/devices/jumps.h"
#include "core/formats/isolated.h"
#include "core/formats/native.h"
#include "core/formats/replay.h"
#include "core/graph/metadata.h"
#include "server/lifecycle/automatic_normalization.h"
#include "server/lifecycle/guard_fit.h"
#include "server/lifecycle/settings.h"
#include "server/lifecycle/versions.h"
#include "server/observe/audit.h"

namespace reflexd {
namespace {

// A version's share of memory besides its weights, state and lanes.
constexpr int64_t kBytesPerVersion = 64 * 1024;

absl::Status TooLarge(int64_t limit) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the upload is larger than the limit of %s; raise --max-upload-bytes",
      FormatBytes(limit)));
}

// Ignoring a late 'hold' would activate a version that was not meant to be.
bool ChangesOptions(const api::UploadCheckpointRequest& later,
                    const api::UploadCheckpointRequest& header) {
  api::UploadCheckpointRequest merged = header;
  merged.MergeFrom(later);
  // Merging would double its lists.
  if (later.has_onnx()) *merged.mutable_onnx() = later.onnx();
  merged.set_sha256(header.sha256());
  return merged.SerializeAsString() != header.SerializeAsString();
}

ImportOptions ImportOptionsOf(const api::UploadCheckpointRequest& header) {
  ImportOptions options;
  if (header.has_gru_fast_tanh())
    options.gru_fast_tanh = header.gru_fast_tanh();
  if (header.has_td3_head()) options.td3_head = header.td3_head();
  const api::OnnxOptions& onnx = header.onnx();
  for (const api::OnnxOptions::State& state : onnx.states()) {
    options.onnx.states.emplace_back(state.input(), state.output());
  }
  options.onnx.not_state.assign(onnx.not_state().begin(),
                                onnx.not_state().end());
  options.onnx.hidden_state = onnx.hidden_state();
  options.onnx.cache_length = onnx.cache_length();
  if (onnx.has_batch_axis()) options.onnx.batch_axis = onnx.batch_axis();
  for (const api::OnnxOptions::Dimension& dimension : onnx.dimensions()) {
    options.onnx.dimensions[dimension.name()] = dimension.length();
  }
  return options;
}

int64_t WeightBytes(const Graph& graph) {
  return graph.ParameterCount() * int64_t{sizeof(float)};
}

// A loaded version holds its weights twice: as the graph has them, and packed.
// Its plan and its revision each have a copy of the metadata.
// It also holds a row's working memory for each batch of steps that can run at
// once, and for one Evaluate, which a small file can make large.
int64_t EstimateBytes(const Plan& plan, Devices& devices) {
  const int64_t lanes = devices.cpu_concurrency() + 1;
  return 2 * (WeightBytes(*plan.graph) + MetadataBytes(*plan.graph)) +
         lanes * plan.arena_size * int64_t{sizeof(float)};
}

// Without its sessions, which have a limit of their own.
int64_t HeldBytes(Version& version) {
  return WeightBytes(version.graph()) + 2 * MetadataBytes(version.graph()) +
         version.bytes() - version.executable().slab().bytes();
}

absl::Status CheckRoom(const Catalog& catalog, int64_t needed) {
  int64_t used = 0;
  for (const auto& state : catalog.List()) {
    for (const auto& [number, kept] : state->versions) {
      used += kBytesPerVersion + HeldBytes(*kept->loaded) +
              kept->loaded->sample().bytes();
    }
  }
  const int64_t limit = catalog.options().max_model_bytes;
  if (used + needed <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "it needs %s, and the loaded versions hold %s of the limit of %s; set "
      "keep_versions, delete a model, or raise --max-model-bytes",
      FormatBytes(needed), FormatBytes(used), FormatBytes(limit)));
}

absl::StatusOr<PlacementOptions> PlacementFor(
    const Catalog& catalog, const api::UploadCheckpointRequest& header) {
  api::ModelSettings settings;
  if (const auto state = catalog.Find(header.model()); state.ok()) {
    settings = (*state)->record.settings();
  }
  RETURN_IF_ERROR(MergeSettings(header.settings(), settings));
  return PlacementOf(settings);
}

// The import has replayed the example on the CPU in fp32, which says nothing of
// another device or precision.
absl::Status CheckExampleAsServed(const Version& version,
                                  const Example& example) {
  const Placement& placement = version.placement();
  const bool is_fp32 = placement.precision == Precision::kFp32;
  if (placement.device == DeviceChoice::kCpu && is_fp32)
    return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const Replay replay,
      ReplayExampleOn(version.executable(), example, placement.precision,
                      OutputsThatJump(version.plan().program)));
  if (replay.misfit <= 1) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "on the device '%s' in %s, the model does not reproduce its own example: "
      "%s; upload it with the setting %s",
      DeviceChoiceName(placement.device), PrecisionName(placement.precision),
      replay.worst, is_fp32 ? "device=cpu" : "precision=fp32"));
}

}  // namespace

absl::Status Upload::Add(api::UploadCheckpointRequest& message) {
  const int64_t limit = catalog_.options().max_upload_bytes;
  const std::string data = std::move(*message.mutable_data());
  message.clear_data();
  const std::string sha256 = absl::AsciiStrToLower(message.sha256());
  if (!header_) {
    RETURN_IF_ERROR(CheckModelName(message.model()));
    if (std::cmp_greater(message.size(), limit)) return TooLarge(limit);
    header_ = message;
  } else if (ChangesOptions(message, *header_)) {
    return Invalid(
        "a later message of the upload changes its model or its options; give "
        "them in the first message");
  }
  if (!sha256.empty()) header_->set_sha256(sha256);

  if (share_.bytes() + std::ssize(data) > limit) return TooLarge(limit);
  RETURN_IF_ERROR(share_.Grow(std::ssize(data)));
  hash_.Update(data);
  return buffer_.Append(data);
}

absl::Status Upload::Finish(api::UploadCheckpointResponse& response,
                            const std::function<bool()>& cancelled) {
  if (!header_)
    return Invalid("the upload has no message; send 'model' and 'data'");
  const absl::string_view file = buffer_.bytes();
  if (header_->size() != 0 && header_->size() != file.size()) {
    return Invalid(
        "the upload has %d bytes where %d were announced; send it again",
        file.size(), header_->size());
  }
  const std::string sha256 = hash_.FinishHex();
  if (!header_->sha256().empty() && header_->sha256() != sha256) {
    return Invalid(
        "the upload has SHA-256 %s where %s was announced; send it again",
        sha256, Quote(header_->sha256()));
  }
  header_->set_sha256(sha256);
  header_->set_size(file.size());
  const auto check_wanted = [&] {
    return cancelled() ? absl::CancelledError("the upload was cancelled")
                       : absl::OkStatus();
  };
  RETURN_IF_ERROR(check_wanted());
  return AddVersion(catalog_, devices_, *header_, file,
                    ImportOptionsOf(*header_), response,
                    [&](Edit&) { return check_wanted(); });
}

absl::StatusOr<NewVersion> PrepareVersion(
    const Catalog& catalog, Devices& devices,
    const api::UploadCheckpointRequest& header, absl::string_view file,
    const ImportOptions& import) {
  ASSIGN_OR_RETURN(const PlacementOptions placement,
                   PlacementFor(catalog, header));

  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   ParseCheckpointIsolated(file, import));
  ASSIGN_OR_RETURN(const auto plan, MakePlan(checkpoint.graph));
  RETURN_IF_ERROR(CheckRoom(catalog, EstimateBytes(*plan, devices)));
  const bool was_native = checkpoint.format == Format::kNative;
  std::string converted =
      was_native ? "" : WriteNative(checkpoint.graph, checkpoint.example);
  const absl::string_view native = was_native ? file : converted;

  KeptVersion version;
  ASSIGN_OR_RETURN(version.loaded, Version::Load(plan, devices, placement));
  // Some layers pack their weights into more room than the estimate has.
  RETURN_IF_ERROR(CheckRoom(catalog, HeldBytes(*version.loaded)));
  if (checkpoint.example) {
    RETURN_IF_ERROR(CheckExampleAsServed(*version.loaded, *checkpoint.example));
  }
  version.revision = version.loaded->revision();
  version.record.set_format(std::string(FormatName(checkpoint.format)));
  for (const std::string& notice : checkpoint.notices) {
    version.record.add_notices(Printable(notice));
  }
  version.record.set_uploaded_sha256(header.sha256());
  version.record.set_native_sha256(was_native ? header.sha256()
                                              : Sha256Hex(native));
  version.record.set_native_size(native.size());
  return NewVersion{std::move(version), file, std::move(converted)};
}

absl::Status EnlistVersion(const CatalogOptions& options,
                           const api::UploadCheckpointRequest& header,
                           const NewVersion& version, Edit& edit,
                           api::UploadCheckpointResponse& response) {
  ModelState& state = edit.state;
  api::ModelSettings& settings = *state.record.mutable_settings();
  const api::ModelSettings before = settings;
  RETURN_IF_ERROR(MergeSettings(header.settings(), settings));
  RETURN_IF_ERROR(
      AdmitGatheringChange(before, header.settings(), settings, version.kept));
  const auto kept = std::make_shared<KeptVersion>(version.kept);
  const uint64_t number = state.record.last_version() + 1;
  state.record.set_last_version(number);
  kept->loaded->set_number(number);
  kept->record.mutable_created()->set_seconds(std::time(nullptr));
  response.set_version(number);
  response.set_sha256(header.sha256());
  *response.mutable_notices() = kept->record.notices();
  if (const absl::Status status = CheckCanGather(settings, *kept);
      !status.ok()) {
    response.add_notices("Its statistics will stay as they are: " +
                         std::string(status.message()) + ".");
  }

  bool activate = !state.exists() || !header.hold();
  if (state.exists() && activate) {
    absl::Status fit = header.allow_port_change()
                           ? absl::OkStatus()
                           : CheckSamePorts(state, *kept->loaded);
    fit.Update(CheckGuardsFit(before, state, *kept->loaded));
    activate = fit.ok();
    if (!activate)
      response.add_notices("Held: " + std::string(fit.message()) + ".");
  }
  response.set_active(activate);
  kept->record.set_held_by_operator(!activate && ActingAs::Current().is_person);
  state.versions[number] = kept;
  if (activate) MakeActive(number, state);
  edit.checkpoint = {number, version.converted.empty()
                                 ? version.file
                                 : absl::string_view(version.converted)};
  ApplyRetention(options, state);
  return absl::OkStatus();
}

absl::Status AddVersion(Catalog& catalog, Devices& devices,
                        const api::UploadCheckpointRequest& header,
                        absl::string_view file, const ImportOptions& import,
                        api::UploadCheckpointResponse& response,
                        const Catalog::Editor& also) {
  const RequestKey key = RequestKey::Of(header);
  ASSIGN_OR_RETURN(const bool done_before,
                   catalog.Recall(header.model(), key, response));
  if (done_before) return absl::OkStatus();
  ASSIGN_OR_RETURN(const NewVersion version,
                   PrepareVersion(catalog, devices, header, file, import));
  return catalog.Change(
      header.model(), key, response,
      [&](Edit& edit) {
        RETURN_IF_ERROR(
            EnlistVersion(catalog.options(), header, version, edit, response));
        return also(edit);
      },
      Catalog::IfAbsent::kCreate);
}

}  // namespace reflexd
