// How the transport shares its resources, without a socket.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <future>

#include "server/transport/acceptor.h"
#include "server/transport/fair_budget.h"
#include "server/transport/fair_pool.h"

namespace reflexd {
namespace {

// Takes one unit at a time, as open calls do.
struct BudgetClient {
  int64_t TakeAllFrom(FairBudget& budget) {
    while (shares.emplace_back(budget, name).GrowTo(1)) continue;
    shares.pop_back();
    return std::ssize(shares);
  }

  const std::string name;
  std::deque<FairBudget::Share> shares = {};
};

TEST(FairBudget, ALoneClientGetsNearlyAllAndLeavesRoomForOthers) {
  FairBudget budget(10'000);
  BudgetClient first{"first"};
  BudgetClient second{"second"};
  BudgetClient third{"third"};
  EXPECT_GT(first.TakeAllFrom(budget), 9'400);
  EXPECT_GT(second.TakeAllFrom(budget), 500);
  EXPECT_GT(third.TakeAllFrom(budget), 30);
  EXPECT_LE(budget.used(), 10'000);
}

TEST(FairBudget, ClientsThatKeepAskingEndWithEqualShares) {
  FairBudget budget(1000);
  BudgetClient early{"early"};
  BudgetClient late{"late"};
  for (int round = 0; round < 2000; ++round) {
    for (BudgetClient* client : {&early, &late}) {
      client->TakeAllFrom(budget);
      client->shares.pop_front();
    }
  }
  EXPECT_NEAR(early.shares.size(), late.shares.size(), 50);
  EXPECT_GT(budget.used(), 950);
}

TEST(FairBudget, OnlyOverdueSharesOfClientsThatHoldAsMuchAreReclaimed) {
  FairBudget budget(100);
  const std::string large = "large";
  const std::string small = "small";
  FairBudget::Share of_small(budget, small);
  FairBudget::Share on_time(budget, large);
  FairBudget::Share overdue(budget, large);
  ASSERT_TRUE(of_small.GrowTo(10) && on_time.GrowTo(30) && overdue.GrowTo(30));
  std::vector<std::string> reclaimed;
  of_small.AllowReclaiming({}, [&] { reclaimed.emplace_back("small"); });
  on_time.AllowReclaiming(kNever, [&] { reclaimed.emplace_back("on time"); });
  overdue.AllowReclaiming({}, [&] { reclaimed.emplace_back("overdue"); });
  EXPECT_FALSE(FairBudget::Share(budget, large).GrowTo(80));
  EXPECT_THAT(reclaimed, testing::ElementsAre("overdue"));
}

TEST(FairPool, ClientsTakeTurns) {
  std::string order;
  std::promise<void> posted;
  const std::future<void> all_posted = posted.get_future();
  {
    FairPool pool("test", 1);
    pool.Post("gate", [&] { all_posted.wait(); });
    for (const char client : {'a', 'a', 'a', 'b', 'b', 'c'})
      pool.Post({client}, [&order, client] { order += client; });
    posted.set_value();
  }
  EXPECT_EQ(order, "abcaba");
}

TEST(PeerFromUri, ReadsEachWayThatGrpcWritesAnAddress) {
  EXPECT_EQ(PeerFromUri("ipv4:10.0.0.7:40312"), "10.0.0.7:40312");
  EXPECT_EQ(PeerFromUri("ipv6:[::1]:7"), "::1:7");
  EXPECT_EQ(PeerFromUri("ipv6:%5B::1%5D:7"), "::1:7");
  EXPECT_EQ(PeerFromUri("ipv6:%5Bfe80::2%252%5D:7"), "fe80::2:7");
  EXPECT_EQ(PeerFromUri("fd:12"), "fd:12");
}

}  // namespace
}  // namespace reflexd
