// The operations that pick values out, by window or by id.

#include <algorithm>
#include <limits>

#include "core/cpu/operations.h"

namespace reflexd::cpu {
namespace {

void SpreadAverages(const Kernels& kernels, const ops::Pool& op,
                    const float* dy, float* dx) {
  for (int64_t i = 0; i < op.height.out; ++i) {
    const ops::Taps down = op.height.At(i);
    for (int64_t j = 0; j < op.width.out; ++j, dy += op.channels) {
      const ops::Taps across = op.width.At(j);
      const int64_t divisor = op.method == ops::Pool::Method::kAverage
                                  ? down.count * across.count
                                  : down.padded * across.padded;
      for (int64_t u = 0; u < down.count; ++u) {
        const int64_t line = down.first + u * op.height.dilation;
        for (int64_t v = 0; v < across.count; ++v) {
          const int64_t cell =
              line * op.width.in + across.first + v * op.width.dilation;
          kernels.add_scaled(dy, 1 / static_cast<float>(divisor), op.channels,
                             dx + cell * op.channels);
        }
      }
    }
  }
}

}  // namespace

void Run(const ops::Pool& op, const ops::Invocation& call,
         const Context& context) {
  const int64_t line_size = op.width.out * op.channels;
  const int64_t work = call.inputs[0].size / op.height.out * kWorkPerElement;
  context.Split(
      call.rows * op.height.out, work, [&](int64_t first, int64_t end) {
        for (int64_t line = first; line < end; ++line) {
          context.kernels.pool(
              op, call.inputs[0].row(line / op.height.out),
              line % op.height.out, call.outputs[0].data + line * line_size,
              call.outputs.size() > 1 ? call.outputs[1].data + line * line_size
                                      : nullptr);
        }
      });
}

void Run(const ops::PoolGradient& op, const ops::Invocation& call,
         const Context& context) {
  const int64_t channels = op.of.channels;
  const int64_t size = call.outputs[0].size;
  context.Split(
      call.rows, size * kWorkPerElement, [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row) {
          const float* dy = call.inputs[0].row(row);
          float* dx = call.outputs[0].row(row);
          std::fill_n(dx, size, 0.0F);
          if (op.of.method != ops::Pool::Method::kMax) {
            SpreadAverages(context.kernels, op.of, dy, dx);
            continue;
          }
          const float* cells = call.inputs[1].row(row);
          for (int64_t at = 0; at < call.inputs[0].size; at += channels) {
            for (int64_t c = 0; c < channels; ++c) {
              dx[static_cast<int64_t>(cells[at + c]) * channels + c] +=
                  dy[at + c];
            }
          }
        }
      });
}

void Run(const ops::Lookup& op, const ops::Invocation& call,
         const Context& /*context*/) {
  float* y = call.outputs[0].data;
  for (int64_t row = 0; row < call.rows; ++row) {
    const float* table = call.inputs[0].row(row);
    const float* ids = call.inputs[1].row(row);
    for (int64_t block = 0; block < op.outer; ++block) {
      for (int64_t i = 0; i < op.count; ++i, y += op.inner) {
        const int64_t entry = op.EntryOf(ids[i]);
        if (entry < 0) {
          std::fill_n(y, op.inner, std::numeric_limits<float>::quiet_NaN());
        } else if (op.inner == 1) {
          *y = table[entry];
        } else {
          std::copy_n(table + entry * op.inner, op.inner, y);
        }
      }
      table += op.length * op.inner;
    }
  }
}

void Run(const ops::Collect& op, const ops::Invocation& call,
         const Context& /*context*/) {
  for (int64_t row = 0; row < call.rows; ++row) {
    const auto turn = static_cast<int64_t>(*call.inputs[1].row(row));
    std::copy_n(call.inputs[0].row(row), op.size,
                call.outputs[0].row(row) + turn * op.size);
  }
}

void Run(const ops::LookupGradient& gradient, const ops::Invocation& call,
         const Context& context) {
  const ops::Lookup& op = gradient.of;
  const ops::Argument& tables = call.outputs[0];
  if (!tables.shared) std::fill_n(tables.data, call.rows * tables.size, 0.0F);
  const float* dy = call.inputs[1].data;
  for (int64_t row = 0; row < call.rows; ++row) {
    float* table = tables.row(row);
    const float* ids = call.inputs[0].row(row);
    for (int64_t block = 0; block < op.outer; ++block) {
      for (int64_t i = 0; i < op.count; ++i, dy += op.inner) {
        const int64_t entry = op.EntryOf(ids[i]);
        if (entry < 0 || entry == op.padding_id) continue;
        context.kernels.add_scaled(dy, 1, op.inner, table + entry * op.inner);
      }
      table += op.length * op.inner;
    }
  }
}

}  // namespace reflexd::cpu
