#include "server/transport/event_loop.h"

#include <gmock/gmock.h>
#include <grpcpp/server_builder.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include "server/transport/turn_queue.h"

namespace reflexd {
namespace {

struct Started {
  int read_before;  // How many requests the loop had read by then.
  bool behind;
};

// Gives a loop bursts of requests, each from a client of its own.
std::vector<Started> StartBursts(int bursts, int requests) {
  EventLoop loop(grpc::ServerBuilder().AddCompletionQueue());
  std::vector<Started> started;
  const std::vector<char> calls(static_cast<size_t>(bursts) * requests);
  int read = 0;
  for (int burst = 1; burst <= bursts; ++burst) {
    const auto done = std::make_shared<std::promise<void>>();
    loop.Post([&, burst, done] {
      for (int i = 0; i < requests; ++i, ++read) {
        loop.TakeTurn(std::to_string(read), &calls[read], [&, burst, done] {
          started.push_back({read, loop.IsBehind()});
          if (static_cast<int>(started.size()) == burst * requests)
            done->set_value();
        });
      }
    });
    done->get_future().wait();
  }
  loop.Stop();
  return started;
}

TEST(EventLoop, ReadsAFloodBeforeServingItSoThatItsWaitIsKnown) {
  const std::vector<Started> started = StartBursts(1, 1000);
  EXPECT_EQ(started.front().read_before, 0);
  EXPECT_FALSE(started.front().behind);
  for (size_t i = 200; i < started.size(); ++i) {
    ASSERT_EQ(started[i].read_before, 1000) << i;
    ASSERT_TRUE(started[i].behind) << i;
  }
}

TEST(EventLoop, IsNeverBehindUnderALightLoad) {
  const std::vector<Started> started = StartBursts(100, 20);
  EXPECT_EQ(started.size(), 2000);
  EXPECT_TRUE(std::ranges::none_of(started, &Started::behind));
}

class TurnQueueTest : public testing::Test {
 protected:
  void Push(const std::string& client, char name) {
    turns_.Push(client, [this, name] { order_ += name; });
  }
  std::string Drain() {
    while (!turns_.empty()) turns_.Pop()();
    return std::exchange(order_, {});
  }

  TurnQueue turns_;
  std::string order_;
};

TEST_F(TurnQueueTest, FavoursTheNewestOnlyForAWhileAndStarvesNoOldOne) {
  const std::string names = "abcdefgh";
  turns_.FavourNewest();
  for (const char name : names) Push("one", name);
  EXPECT_EQ(Drain(), "hgfedacb");
  for (int i = 0; i < 2000; ++i) Push("one", 'x');
  Drain();
  for (const char name : names) Push("one", name);
  EXPECT_EQ(Drain(), names);
}

TEST_F(TurnQueueTest, FavoursTheNewestOfRobotsThatAreAClientEach) {
  turns_.FavourNewest();
  for (const char name : std::string("abcdefgh")) Push({name}, name);
  EXPECT_EQ(Drain(), "hgfedacb");
}

TEST_F(TurnQueueTest, ClientsStillTakeTurnsWhileTheNewestAreFavoured) {
  turns_.FavourNewest();
  for (int i = 0; i < 100; ++i) Push("flood", 'f');
  for (int i = 0; i < 7; ++i) Push("other", 'o');
  EXPECT_THAT(Drain(), testing::StartsWith("fofofofofofofoff"));
}

}  // namespace
}  // namespace reflexd
