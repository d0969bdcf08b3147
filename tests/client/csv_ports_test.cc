#include "client/arrays/arrays.h"
#include "tests/support/testing.h"

namespace reflexd::arrays {
namespace {

using ArraysByName = std::map<std::string, std::vector<double>>;

// Reads one sample, whose values are the numbers of their columns.
absl::StatusOr<ArraysByName> ReadUnder(const std::string& header,
                                       const std::string& sample,
                                       const std::vector<CsvPort>& ports) {
  const auto file = Parse(header + "\n" + sample, {.csv = {.ports = ports}});
  if (!file.ok()) return file.status();
  ArraysByName arrays;
  for (const auto& [name, array] : file->arrays) {
    arrays[name].resize(array->size());
    array->Read(0, absl::MakeSpan(arrays[name]));
  }
  return arrays;
}

const std::vector<CsvPort>& Arm() {
  static const std::vector<CsvPort> ports = {{"joint_pos", {{2}}},
                                             {"force", {{1}}}};
  return ports;
}

TEST(CsvPorts, ColumnsGoByNameHoweverItIsSpelled) {
  const ArraysByName expected = {{"force", {1}}, {"joint_pos", {2, 3}}};
  for (const char* header :
       {"force,joint_pos_0,joint_pos_1", "force,joint_pos[1],joint_pos[2]",
        "force,joint_pos,joint_pos.1", "force,joint_pos,joint_pos",
        "Force (N),Joint Pos 9 [rad],Joint Pos 10 [rad]",
        "FORCE,jointPos0,jointPos1", "force_n,joint_pos_x,joint_pos_y",
        "# made by a robot\n# force,joint_pos_0,joint_pos_1",
        "force (N) joint_pos_0 (rad) joint_pos_1 (rad)",
        "Force,run 3,today\nforce,joint_pos_0,joint_pos_1\nN,rad,rad"}) {
    EXPECT_EQ(Must(ReadUnder(header, "1,2,3", Arm())), expected) << header;
  }
  EXPECT_EQ(Must(ReadUnder("joint_pos_10,force_limit,force,joint_pos_9",
                           "1,2,3,4", Arm())),
            (ArraysByName{{"force", {3}}, {"joint_pos", {4, 1}}}));
}

TEST(CsvPorts, TheLongestAndTheExactNameWin) {
  EXPECT_EQ(Must(ReadUnder("x_dot,X,x", "1,2,3",
                           {{"x", {{1}}}, {"X", {{1}}}, {"x_dot", {{1}}}})),
            (ArraysByName{{"x", {3}}, {"X", {2}}, {"x_dot", {1}}}));
  EXPECT_EQ(
      Must(ReadUnder("m_1_0,m_0_1,m_1_1,m_0_0", "1,2,3,4", {{"m", {{2, 2}}}})),
      (ArraysByName{{"m", {4, 2, 1, 3}}}));
}

TEST(CsvPorts, OtherNamesLeaveTheColumnsInOrder) {
  for (const char* header : {"a,b,c", "a,b,force", "joint_pos_x,b,c"}) {
    EXPECT_EQ(Must(ReadUnder(header, "1,2,3", Arm())),
              (ArraysByName{{"", {1, 2, 3}}}))
        << header;
  }
}

TEST(CsvPorts, AHeaderThatContradictsTheOrderIsRefused) {
  for (const char* header :
       {"force,a,b", "force_before,a,b", "time,joint_pos_0,force",
        "joint_pos_0,joint_pos_0,force", "joint_pos_1,joint_pos_0,c"}) {
    EXPECT_TRUE(IsInvalid(ReadUnder(header, "1,2,3", Arm()),
                          {"--columns", "'joint_pos', 'force'"}))
        << header;
  }
  EXPECT_TRUE(IsInvalid(
      ReadUnder("force", "1",
                {{"x", {{1}}}, {"force", {{1}}, CsvPort::Use::kOptional}}),
      {"0 columns for 'x'"}));
  EXPECT_TRUE(IsInvalid(ReadUnder("Ma\xdf", "1", {{"Maß", {{1}}}}), {"UTF-8"}));
}

}  // namespace
}  // namespace reflexd::arrays
