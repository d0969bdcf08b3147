#include "core/learn/ppo_parts.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/metadata.h"
#include "core/learn/graph_queries.h"

namespace reflexd::learn {
namespace {

constexpr int64_t kSmallestBatch = 8;
constexpr int64_t kSmallestRound = 64;
// Unless the least round needs more, buffers and networks each stay within
// this, since the job's memory is reserved whether or not many robots come.
constexpr int64_t kModestBytes = int64_t{512} << 20;

// A round has room for final observations, and for steps that come late.
int64_t CapacityFor(int64_t round) { return round + round / 2 + 4; }

absl::Status CreateNetworks(Backend& backend, const Graph& policy,
                            const CriticDesign& design,
                            const Settings& settings, int64_t max_bytes,
                            PpoParts& parts) {
  parts.actor.reset();
  parts.critic.reset();
  const OptimizerSettings adam{.epsilon = parts.tuning.adam_epsilon};
  BackpropOptions options{.capacity = parts.tuning.most_batch,
                          .frozen = settings.frozen,
                          .max_bytes = std::max<int64_t>(max_bytes, 0),
                          .precision = settings.precision};
  ASSIGN_OR_RETURN(parts.actor, PpoActor::Create(backend, policy, design.shown,
                                                 options, adam));
  options.frozen.clear();
  options.max_bytes = std::max<int64_t>(max_bytes - parts.actor->bytes(), 0);
  ASSIGN_OR_RETURN(parts.critic,
                   PpoCritic::Create(backend, design, options, adam));
  return absl::OkStatus();
}

absl::Status FitNetworks(Backend& backend, const Graph& policy,
                         const CriticDesign& design, const Settings& settings,
                         PpoParts& parts) {
  PpoTuning& tuning = parts.tuning;
  tuning.most_batch = std::min(tuning.BatchFor(tuning.most_round),
                               CapacityFor(tuning.most_round));
  const int64_t room = settings.max_bytes - parts.bytes;
  while (true) {
    tuning.least_batch = std::min(tuning.least_batch, tuning.most_batch);
    const bool is_last =
        settings.batch_size || tuning.most_batch <= kSmallestBatch;
    const bool is_spare =
        tuning.most_batch > tuning.BatchFor(tuning.least_round);
    const int64_t limit = is_last    ? room
                          : is_spare ? std::min(room / 2, kModestBytes)
                                     : room / 4 * 3;
    const absl::Status status =
        CreateNetworks(backend, policy, design, settings, limit, parts);
    if (is_last || !absl::IsResourceExhausted(status)) return status;
    tuning.most_batch /= 2;
  }
}

absl::Status FitRounds(const Settings& settings, PpoParts& parts) {
  PpoTuning& tuning = parts.tuning;
  constexpr int64_t kBytesOfIndices = 32;  // In batches and in Replay.
  const int64_t row_bytes =
      2 * Rollout::BytesPerRow(parts.layout) + kBytesOfIndices +
      int64_t{sizeof(float)} *
          (parts.actor->choice_size() + parts.critic->row_size());
  const auto round_within = [&](int64_t bytes) {
    return (bytes / row_bytes - 4) / 3 * 2;
  };
  const int64_t largest = round_within(settings.max_bytes - parts.bytes);
  const int64_t needed = settings.steps_per_round.value_or(
      std::min(tuning.least_round, kSmallestRound));
  if (largest < needed) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "rounds of %d steps need %s with the networks, and the limit is %s; "
        "lower --steps-per-round, or raise the server's --max-training-bytes",
        needed, FormatBytes(parts.bytes + CapacityFor(needed) * row_bytes),
        FormatBytes(settings.max_bytes)));
  }
  if (largest < tuning.least_round) {
    tuning.least_round = largest;
    parts.notices.push_back(absl::StrFormat(
        "--max-training-bytes leaves room for rounds of only %d steps.",
        largest));
  }
  tuning.most_round = std::max(
      tuning.least_round,
      std::min({tuning.most_round, largest, round_within(kModestBytes)}));
  parts.layout.capacity = CapacityFor(tuning.most_round);
  parts.bytes += parts.layout.capacity * row_bytes;
  parts.actor->Reserve(parts.layout.capacity);
  parts.critic->Reserve(parts.layout.capacity);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PpoParts> PpoParts::Create(Backend& backend, const Graph& policy,
                                          const Settings& settings,
                                          const PpoTuning& tuning) {
  ASSIGN_OR_RETURN(CriticDesign design,
                   DesignCritic(policy, settings.critic, settings.seed));
  PpoParts parts{.tuning = tuning,
                 .keeps_critic = design.is_kept,
                 .layout = {.observation_size = ObservationSize(policy),
                            .initial_state = InitialState(policy),
                            .keeps_changes = design.reads_changes},
                 .notices = std::move(design.notices)};

  // The present policy, the older ones, and two while a round ends.
  parts.bytes = int64_t{kMostLag + 3} *
                (int64_t{sizeof(float)} * policy.ParameterCount() +
                 MetadataBytes(policy));
  RETURN_IF_ERROR(FitNetworks(backend, policy, design, settings, parts));
  parts.bytes += parts.actor->bytes() + parts.critic->bytes();
  RETURN_IF_ERROR(FitRounds(settings, parts));
  return parts;
}

}  // namespace reflexd::learn
