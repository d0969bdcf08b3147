// What the server's sessions ask of a GPU, counted on the emulator.

#include <array>
#include <future>

#include "core/cpu/cpu_backend.h"
#include "server/sessions/dispatcher.h"
#include "tests/cuda/support.h"

namespace reflexd {
namespace {

// Launches, copies and waits.
using Calls = std::array<int64_t, 3>;

class EmulatedSessions : public testing::Test {
 protected:
  void Open(CudaPath path, int max_launch_rows) {
    const auto open = [=, this] {
      EmulatedGpu gpu(path, {}, max_launch_rows);
      device_ = gpu.device;
      return std::move(gpu.backend);
    };
    // Steps take no time by this clock, so that no batch is cut into slices.
    devices_ =
        Must(Devices::Open(DeviceChoice::kCuda, {Must(NewCpuBackend()), open,
                                                 true, [] { return 0.0; }}));
    dispatcher_.emplace(DispatcherOptions{.session_limit = {100'000, 1 << 30}},
                        clock_);
    version_ = Must(Version::Load(Chain({1}, {GruLayer(2)}), *devices_, {}));
    version_->set_number(1);
    for (const char* model : {"first", "second"}) {
      ModelSnapshot snapshot;
      snapshot.name = model;
      snapshot.active = version_;
      snapshot.versions[version_->number()] = version_;
      dispatcher_->Publish(std::move(snapshot));
    }
  }

  // Steps the robots from `first` on, and returns their tokens.
  std::vector<std::string> Step(const char* model, int first, int64_t rows,
                                uint64_t step,
                                const std::vector<std::string>& tokens = {}) {
    std::vector<std::string> names;
    std::vector<float> values;
    for (int64_t i = first; i < first + rows; ++i) {
      names.push_back(std::to_string(i));
      values.push_back(static_cast<float>(i % 97) / 97);
    }
    const std::vector<uint64_t> steps(rows, step);
    const std::vector<int64_t> shape = {rows, 1};
    std::promise<void> done;
    StepJob job;
    job.request.sessions.assign(names.begin(), names.end());
    job.request.inputs = {{.shape = shape, .values = values}};
    job.request.steps = steps;
    job.request.states.assign(tokens.begin(), tokens.end());
    job.request.return_states = true;
    job.done = [&] { done.set_value(); };
    Must(dispatcher_->Find(model))->Submit(job);
    done.get_future().wait();
    Must(job.result.refusal.status);
    return job.result.states;
  }

  Calls CallsOf(absl::FunctionRef<void()> work) {
    const emulator::Counters before = device_->counters();
    work();
    const emulator::Counters after = device_->counters();
    return {after.Launches() - before.Launches(), after.copies - before.copies,
            after.waits - before.waits};
  }

  // So that the slab's growth is not counted.
  void MakeRoom() {
    std::vector<Slot> slots(30'000);
    Must(version_->executable().slab().Allocate(absl::MakeSpan(slots)));
    version_->executable().slab().Free(slots);
  }

  emulator::Emulator* device_ = nullptr;
  std::unique_ptr<Devices> devices_;
  const Clock clock_{};
  std::optional<Dispatcher> dispatcher_;
  VersionPtr version_;
};

TEST_F(EmulatedSessions, TokensCostNoCallsForEachRow) {
  for (const CudaPath path : {CudaPath::kFused, CudaPath::kGraph}) {
    version_.reset();
    dispatcher_.reset();
    const int most = path == CudaPath::kFused ? 4096 : 64;
    Open(path, most);
    MakeRoom();
    for (const int rows : {1, most}) {
      SCOPED_TRACE(rows);
      std::vector<std::string> first;
      std::vector<std::string> second;
      std::vector<std::string> other;
      EXPECT_EQ(CallsOf([&] { first = Step("first", rows, rows, 0); }),
                (Calls{1, 0, 1}));
      second = Step("first", rows, rows, 1);
      EXPECT_NE(second, first);
      // A retry reads from the slab what the step had brought along.
      EXPECT_EQ(CallsOf([&] { other = Step("first", rows, rows, 1); }),
                (Calls{1, 0, 1}));
      EXPECT_TRUE(other == second);
      // The other model knows none of these sessions, and takes their tokens.
      EXPECT_EQ(CallsOf([&] { other = Step("second", rows, rows, 1, first); }),
                (Calls{2, 0, 2}));
      EXPECT_TRUE(other == second);
    }
  }
}

TEST_F(EmulatedSessions, AnExportAndARestoreCopyManySessionsAtOnce) {
  Open(CudaPath::kFused, 4096);
  MakeRoom();
  Step("first", 0, 1000, 0);
  SessionPage page;
  // The table's lock is held for 512 sessions at a time.
  EXPECT_EQ(
      CallsOf([&] {
        page = Must(
            Must(dispatcher_->Find("first"))->sessions().List(0, 1000, true));
      }),
      (Calls{2, 0, 2}));
  EXPECT_EQ(CallsOf([&] {
              Must(Must(dispatcher_->Find("second"))
                       ->sessions()
                       .Restore(page.sessions, false));
            }),
            (Calls{1, 0, 1}));
  EXPECT_TRUE(Step("second", 0, 1000, 1) == Step("first", 0, 1000, 1));
}

TEST_F(EmulatedSessions, ALoadBuildsGraphsOnlyForTheLanesThatItKeeps) {
  Open(CudaPath::kGraph, 8);
  // Two lanes for steps and one for evaluations, at 1, 2, 4 and 8 rows.
  EXPECT_EQ(device_->counters().captures, 3 * 4);
}

}  // namespace
}  // namespace reflexd
