#include "client/cpp/onnx_bundle.h"

#include <filesystem>

#include "core/formats/checkpoint.h"
#include "core/formats/digest.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/support/testing.h"

namespace reflexd::client {
namespace {

std::string PlainOnnx() {
  return OnnxFile(
      "(float[N,2] x) => (float y) <float[2] w = {0,0}> { y = Mul(x, w) }", 17,
      {{"location", "w.data"}});
}

TEST(OnnxBundle, HoldsTheModelThatReflexctlSends) {
  for (const std::string& location : std::vector<std::string>{
           "w.data", "model.onnx", "./sub/" + std::string(150, 'w')}) {
    const TempDir folder;
    std::filesystem::create_directory(folder.path() + "/sub");
    const std::string path = folder.Write(
        "policy", WithExternalData(PlainOnnx(), {{"location", location}}));
    EXPECT_TRUE(IsInvalid(BundleOnnx(path), {"not beside it"}));
    folder.Write(location, "12345678");
    const std::string tar = Must(BundleOnnx(path)).value();
    EXPECT_EQ(WeightsDigest(Must(ParseCheckpoint(tar)).graph),
              WeightsDigest(Must(LoadCheckpoint(path)).graph));
  }
}

TEST(OnnxBundle, LeavesOtherFilesToTheServer) {
  const TempDir folder;
  folder.Write("w.data", "12345678");
  const std::string external =
      WithExternalData(PlainOnnx(), {{"location", "w.data"}});
  for (const std::string& bytes :
       {PlainOnnx(), external.substr(0, external.size() - 1)}) {
    EXPECT_EQ(Must(BundleOnnx(folder.Write("m", bytes))), std::nullopt);
  }
}

TEST(OnnxBundle, NeverReadsOutsideTheFolder) {
  const TempDir folder;
  std::filesystem::create_directory(folder.path() + "/sub");
  for (const std::string& location :
       {folder.Write("w.data", "12345678"), std::string("../w.data")}) {
    const std::string path = folder.Write(
        "sub/m", WithExternalData(PlainOnnx(), {{"location", location}}));
    EXPECT_TRUE(IsInvalid(BundleOnnx(path), {"within the model's folder"}));
  }
}

}  // namespace
}  // namespace reflexd::client
