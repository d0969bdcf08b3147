#pragma once

// What reflex.v1.TrainingSettings means to the core.

#include "core/train/trainer.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// It leaves the batch's size, the schedule's end and the memory to the caller.
absl::StatusOr<TrainerSettings> TrainerSettingsOf(
    const api::TrainingSettings& settings);

absl::StatusOr<Backend*> TrainingBackend(Devices& devices,
                                         const api::TrainingSettings& settings,
                                         const Plan& plan, int64_t batch_rows);

// Makes a trainer whose memory is taken from `share`.
absl::StatusOr<std::unique_ptr<Trainer>> TrainerWithin(
    MemoryBudget::Share& share, Backend& backend, Graph graph,
    TrainerSettings settings);

// Takes from the training budget, or names the flag that sets it.
absl::Status TakeTrainingMemory(MemoryBudget::Share& share, int64_t bytes);

}  // namespace reflexd
