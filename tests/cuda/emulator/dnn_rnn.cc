// By the equations of cudnnRNNMode_t.

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "tests/cuda/emulator/dnn.h"

namespace reflexd::emulator {
namespace {

using cuda::RnnData;
using cuda::RnnGate;
using cuda::RnnProblem;
using cuda::RnnSide;

constexpr int64_t kRnnWorkspaceBytes = 512;

const char* RnnFault(const RnnProblem& p) {
  if (std::min({p.steps, p.batch, p.input, p.hidden}) < 1) {
    return "a dimension is not positive";
  }
  return p.steps > 65535 ? "a sequence is too long" : nullptr;
}

// A problem's sizes, and the layouts of its weight space and its reserve.
struct RnnLayout {
  // The reserve keeps these for each unit, after its gates.
  static constexpr int kExtra =
      4;  // An LSTM's c, or what a GRU's r multiplies.
  static constexpr int kKept = 5;

  explicit RnnLayout(const RnnProblem& p)
      : gates(p.lstm ? 4 : 3),
        hidden(p.hidden),
        input(p.input),
        states(p.batch * hidden),
        lines(int64_t{p.steps} * p.batch) {}

  int64_t Depth(int id) const { return id < gates ? input : hidden; }

  // The weight space is opaque, so this one has gaps, and runs backwards.
  int64_t GateSize() const {
    return hidden * (std::max(input, hidden) + 1) + 3;
  }
  int64_t weights() const { return GateSize() * 2 * gates; }
  RnnGate Gate(void* space, int id) const {
    float* start =
        static_cast<float*>(space) + (2 * gates - 1 - id) * GateSize();
    return {start + hidden + 1, start};
  }

  // The last float says whether a forward call has filled it.
  int64_t reserve() const { return lines * hidden * kKept + 1; }

  int gates;
  int64_t hidden;
  int64_t input;
  int64_t states;
  int64_t lines;
};

float Sigma(float x) { return 1 / (1 + std::exp(-x)); }

std::vector<float> StateOrZeros(const float* address, int64_t size) {
  std::vector<float> values(size);
  if (address != nullptr) {
    std::copy_n(FloatsOnHost(address), size, values.begin());
  }
  return values;
}

void KeepIfWanted(const std::vector<float>& values, float* address) {
  if (address != nullptr) std::ranges::copy(values, FloatsOnHost(address));
}

void RunRnn(const RnnProblem& p, const RnnData& data) {
  const RnnLayout s(p);
  void* weights = OnHost(data.weights.address);
  const float* x = FloatsOnHost(data.x.sequence);
  float* y = FloatsOnHost(data.y.sequence);
  std::vector<float> h = StateOrZeros(data.x.h, s.states);
  std::vector<float> c = StateOrZeros(data.x.c, s.states);
  std::vector<float> reserve(s.reserve(), 1);
  for (int64_t line = 0; line < s.lines; ++line) {
    const int64_t state = line % p.batch * s.hidden;
    for (int64_t i = 0; i < s.hidden; ++i) {
      const auto linear = [&](int id) {
        const RnnGate gate = s.Gate(weights, id);
        const float* matrix = gate.matrix + i * s.Depth(id);
        const float* values = id < s.gates ? x + line * s.input : &h[state];
        if (!p.tf32) return gate.bias[i] + Dot(matrix, values, s.Depth(id));
        float sum = gate.bias[i];
        for (int64_t k = 0; k < s.Depth(id); ++k) {
          sum += ToTf32(matrix[k]) * ToTf32(values[k]);
        }
        return sum;
      };
      const auto both = [&](int id) {
        return linear(id) + linear(id + s.gates);
      };
      float* kept = &reserve[(line * s.hidden + i) * RnnLayout::kKept];
      float& extra = kept[RnnLayout::kExtra];
      float& result = y[line * s.hidden + i];
      kept[0] = Sigma(both(0));
      kept[1] = Sigma(both(1));
      if (p.lstm) {
        kept[2] = std::tanh(both(2));
        kept[3] = Sigma(both(3));
        extra = c[state + i] = kept[1] * c[state + i] + kept[0] * kept[2];
        result = kept[3] * std::tanh(extra);
      } else {
        extra = linear(5);
        kept[2] = std::tanh(linear(2) + kept[0] * extra);
        result = (1 - kept[1]) * kept[2] + kept[1] * h[state + i];
      }
    }
    std::copy_n(y + line * s.hidden, s.hidden, &h[state]);
  }
  KeepIfWanted(h, data.y.h);
  KeepIfWanted(c, data.y.c);
  KeepIfWanted(reserve, static_cast<float*>(data.reserve.address));
}

// One unit's gradient for each linLayerID. Leaves in `dh` and `dc` the part of
// the previous state's gradient that passes through no weight.
std::array<float, 8> GateGradients(bool lstm, const float* kept, float previous,
                                   float& dh, float& dc) {
  const auto slope = [&](int i) {
    return i == 2 ? 1 - kept[2] * kept[2] : kept[i] * (1 - kept[i]);
  };
  const float extra = kept[RnnLayout::kExtra];
  if (!lstm) {
    const float n = dh * (1 - kept[1]) * slope(2);
    const float r = n * extra * slope(0);
    const float z = dh * (previous - kept[2]) * slope(1);
    dh *= kept[1];
    return {r, z, n, r, z, n * kept[0]};
  }
  const float squashed = std::tanh(extra);
  dc += dh * kept[3] * (1 - squashed * squashed);
  const float i = dc * kept[2] * slope(0);
  const float f = dc * previous * slope(1);
  const float g = dc * kept[0] * slope(2);
  const float o = dh * squashed * slope(3);
  dc *= kept[1];
  dh = 0;
  return {i, f, g, o, i, f, g, o};
}

absl::Status RunRnnBackward(const RnnProblem& p, const RnnData& data,
                            const RnnSide& dy, const RnnSide& dx,
                            void* dweights) {
  const RnnLayout s(p);
  auto* reserve = static_cast<float*>(OnHost(data.reserve.address));
  if (reserve[s.reserve() - 1] != 1) {
    return absl::InternalError("the reserve is not fresh from a forward call");
  }
  const std::vector<float> first_h = StateOrZeros(data.x.h, s.states);
  const std::vector<float> first_c = StateOrZeros(data.x.c, s.states);
  std::vector<float> dh = StateOrZeros(dy.h, s.states);
  std::vector<float> dc = StateOrZeros(dy.c, s.states);
  std::fill_n(FloatsOnHost(dx.sequence), s.lines * s.input, 0.0F);
  std::vector<std::array<float, 8>> gradients(s.hidden);
  for (int64_t line = s.lines - 1; line >= 0; --line) {
    const int64_t state = line % p.batch * s.hidden;
    const int64_t before = line * s.hidden - s.states;
    const float* h =
        before < 0 ? &first_h[state] : FloatsOnHost(data.y.sequence) + before;
    for (int64_t i = 0; i < s.hidden; ++i) {
      const float c =
          before < 0
              ? first_c[state + i]
              : reserve[(before + i) * RnnLayout::kKept + RnnLayout::kExtra];
      dh[state + i] += FloatsOnHost(dy.sequence)[line * s.hidden + i];
      gradients[i] = GateGradients(
          p.lstm, &reserve[(line * s.hidden + i) * RnnLayout::kKept],
          p.lstm ? c : h[i], dh[state + i], dc[state + i]);
    }
    for (int id = 0; id < 2 * s.gates; ++id) {
      const bool outer = id < s.gates;
      const float* in =
          outer ? FloatsOnHost(data.x.sequence) + line * s.input : h;
      float* din =
          outer ? FloatsOnHost(dx.sequence) + line * s.input : &dh[state];
      const RnnGate gate = s.Gate(OnHost(data.weights.address), id);
      const RnnGate dgate = s.Gate(OnHost(dweights), id);
      for (int64_t i = 0; i < s.hidden; ++i) {
        dgate.bias[i] += gradients[i][id];
        for (int64_t k = 0; k < s.Depth(id); ++k) {
          dgate.matrix[i * s.Depth(id) + k] += gradients[i][id] * in[k];
          din[k] += gradients[i][id] * gate.matrix[i * s.Depth(id) + k];
        }
      }
    }
  }
  KeepIfWanted(dh, dx.h);
  KeepIfWanted(dc, dx.c);
  std::fill_n(reserve, s.reserve(), NAN);
  return absl::OkStatus();
}

void AddSide(const RnnLayout& s, const RnnSide& side, int64_t width,
             bool written, std::vector<Use>& uses) {
  const auto use = written ? Writes : Reads;
  uses.push_back(use(side.sequence, s.lines * width));
  for (const float* state : {side.h, side.c}) {
    if (state != nullptr) uses.push_back(use(state, s.states));
  }
}

const char* SpaceFault(const RnnProblem& p, const RnnData& data,
                       bool with_reserve) {
  if (RnnFault(p) != nullptr) return RnnFault(p);
  const RnnLayout s(p);
  if (data.weights.bytes < s.weights() * 4) {
    return "the weight space is too small";
  }
  if (with_reserve && data.reserve.bytes < s.reserve() * 4) {
    return "the reserve is too small";
  }
  return nullptr;
}

std::vector<Use> SpacesOf(const RnnData& data) {
  return {{data.weights.address, data.weights.bytes},
          {data.reserve.address, data.reserve.bytes, true}};
}

}  // namespace

absl::StatusOr<cuda::RnnSizes> EmulatedDnn::SizesOf(const RnnProblem& problem) {
  RETURN_IF_ERROR(
      Admit("cudnnGetRNNTempSpaceSizes", problem.batch, RnnFault(problem)));
  const RnnLayout s(problem);
  return cuda::RnnSizes{s.weights() * 4, kRnnWorkspaceBytes, s.reserve() * 4};
}

absl::StatusOr<std::vector<RnnGate>> EmulatedDnn::GatesOf(
    const RnnProblem& problem, cuda::Workspace weights) {
  RETURN_IF_ERROR(Admit("cudnnGetRNNWeightParams", problem.batch,
                        SpaceFault(problem, {.weights = weights}, false)));
  const RnnLayout s(problem);
  std::vector<RnnGate> gates;
  for (int id = 0; id < 2 * s.gates; ++id) {
    gates.push_back(s.Gate(weights.address, id));
  }
  return gates;
}

absl::Status EmulatedDnn::RnnForward(const RnnProblem& problem,
                                     const RnnData& data) {
  constexpr const char* kName = "cudnnRNNForward";
  RETURN_IF_ERROR(Admit(kName, problem.batch, SpaceFault(problem, data, true)));
  const RnnLayout s(problem);
  Job job{problem, &Counters::recurrences_run, SpacesOf(data), data.workspace,
          kRnnWorkspaceBytes};
  AddSide(s, data.x, s.input, false, job.uses);
  AddSide(s, data.y, s.hidden, true, job.uses);
  return Submit(kName, job, [=] {
    RunRnn(problem, data);
    return absl::OkStatus();
  });
}

absl::Status EmulatedDnn::RnnBackward(const RnnProblem& problem,
                                      const RnnData& data, const RnnSide& dy,
                                      const RnnSide& dx, void* dweights) {
  constexpr const char* kName = "cudnnRNNBackwardData_v8";
  RETURN_IF_ERROR(Admit(kName, problem.batch, SpaceFault(problem, data, true)));
  const RnnLayout s(problem);
  Job job{problem, &Counters::recurrences_run, SpacesOf(data), data.workspace,
          kRnnWorkspaceBytes};
  AddSide(s, data.x, s.input, false, job.uses);
  AddSide(s, {data.y.sequence}, s.hidden, false, job.uses);
  AddSide(s, dy, s.hidden, false, job.uses);
  AddSide(s, dx, s.input, true, job.uses);
  job.uses.push_back({dweights, data.weights.bytes, true});
  return Submit(kName, job, [=] {
    return RunRnnBackward(problem, data, dy, dx, dweights);
  });
}

}  // namespace reflexd::emulator
