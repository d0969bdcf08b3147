#include "core/base/give_way.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <utility>

#include "core/base/parallel_for.h"
#include "core/base/thread_pool.h"

namespace reflexd {
namespace {

using Priority = ThreadPool::Priority;

TEST(SliceTimer, IsOverOnceASlice) {
  SliceTimer timer;
  const auto start =
      std::chrono::steady_clock::time_point() + std::chrono::hours(1);
  int slices = 0;
  for (int i = 0; i < 100; ++i)
    slices += timer.IsOver(start + i * kLowPrioritySlice / 10) ? 1 : 0;
  EXPECT_EQ(slices, 10);
}

// The policy of a pool's thread, and whether it gives way.
std::pair<int, bool> SchedulingOf(Priority priority) {
  std::pair<int, bool> seen;
  ThreadPool("test", 1, priority).Post([&] {
    seen = {sched_getscheduler(0), this_threads_slice.has_value()};
  });
  return seen;
}

TEST(GiveWay, IsForThreadsOfLowPriorityAndThoseThatTheyStart) {
  if (sched_getscheduler(0) != SCHED_OTHER)
    GTEST_SKIP() << "the test itself runs under a special policy";
  EXPECT_EQ(SchedulingOf(Priority::kNormal), std::pair(SCHED_OTHER, false));
  EXPECT_EQ(SchedulingOf(Priority::kBackground), std::pair(SCHED_BATCH, true));
  EXPECT_EQ(SchedulingOf(Priority::kIdle), std::pair(SCHED_IDLE, true));
  std::pair<int, bool> of_helper;
  ThreadPool("test", 1, Priority::kIdle).Post([&] {
    of_helper = SchedulingOf(Priority::kNormal);
  });
  EXPECT_EQ(of_helper, std::pair(SCHED_IDLE, true));
}

TEST(GiveWay, AParallelLoopOffersTheProcessor) {
  const auto start = std::chrono::steady_clock::now();
  bool slice_began = false;
  ThreadPool("test", 1, Priority::kBackground).Post([&] {
    ParallelFor(1).Run(1, [](int64_t /*piece*/) {});
    slice_began = !this_threads_slice.value_or(SliceTimer()).IsOver(start);
  });
  EXPECT_TRUE(slice_began);
}

}  // namespace
}  // namespace reflexd
