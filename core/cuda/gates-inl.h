// The recurrent cells' gates, for kernels-inl.h.

namespace reflexd::cuda {
namespace {

// A gate's value, and its slope there.
struct Gate {
  float value;
  float slope;
};

REFLEXD_DEVICE Gate TanhGate(CellKind kind, float x) {
  if (kind != CellKind::kFastGru) {
    const float value = tanhf(x);
    return {value, fmaf(-value, value, 1)};
  }
  const float c = Clamp(x, -3, 3);
  const float root = (c * c - 9) / (3 * c * c + 9);
  return {RationalTanh(x), root * root};
}

REFLEXD_DEVICE Gate SigmoidGate(CellKind kind, float x) {
  if (kind != CellKind::kFastGru) {
    const float value = Logistic(x);
    return {value, value * (1 - value)};
  }
  const Gate half = TanhGate(kind, x / 2);
  return {(1 + half.value) / 2, half.slope / 4};
}

// Hidden unit `i` of the tile, whose gates start at `at` of both products.
struct Unit {
  REFLEXD_DEVICE Unit(const Instruction& op, const Tile& tile, int i)
      : at(i / op.width * op.depth + i % op.width),
        width(op.width),
        a(tile.Rows(op.in[0]) + at),
        u(tile.Rows(op.in[1]) + at),
        previous(Load(tile.Rows(op.in[2]) + i)) {}

  REFLEXD_DEVICE float Sum(int gate) const {
    return Load(a + gate * width) + Load(u + gate * width);
  }

  int at;
  int width;
  const float* a;
  const float* u;
  float previous;
};

struct GruUnit {
  REFLEXD_DEVICE GruUnit(CellKind kind, const Unit& unit)
      : u(Load(unit.u + 2 * unit.width)),
        r(SigmoidGate(kind, unit.Sum(0))),
        z(SigmoidGate(kind, unit.Sum(1))),
        n(TanhGate(kind, Load(unit.a + 2 * unit.width) + r.value * u)) {}

  float u;  // What r multiplies.
  Gate r;
  Gate z;
  Gate n;
};

struct LstmUnit {
  REFLEXD_DEVICE explicit LstmUnit(const Unit& unit)
      : i(SigmoidGate(CellKind::kLstm, unit.Sum(0))),
        f(SigmoidGate(CellKind::kLstm, unit.Sum(1))),
        g(TanhGate(CellKind::kLstm, unit.Sum(2))),
        o(SigmoidGate(CellKind::kLstm, unit.Sum(3))),
        c(f.value * unit.previous + i.value * g.value),
        squashed(TanhGate(CellKind::kLstm, c)) {}

  Gate i;
  Gate f;
  Gate g;
  Gate o;
  float c;
  Gate squashed;
};

REFLEXD_DEVICE void Gates(const Instruction& op, const Tile& tile) {
  float* h = tile.Rows(op.out[0]);
  float* c = tile.At(op.out[1]);
  ForEach(op, tile, [&](int i) {
    const Unit unit(op, tile, i);
    if (op.cell == CellKind::kLstm) {
      const LstmUnit lstm(unit);
      Store(h + i, lstm.o.value * lstm.squashed.value);
      if (c != nullptr) Store(c + i, lstm.c);
    } else {
      const GruUnit gru(op.cell, unit);
      Store(h + i,
            (1 - gru.z.value) * gru.n.value + gru.z.value * unit.previous);
    }
  });
}

REFLEXD_DEVICE void GatesGradient(const Instruction& op, const Tile& tile) {
  const int n = op.width;
  ForEach(op, tile, [&](int i) {
    const Unit unit(op, tile, i);
    const float dh = Load(tile.At(op.in[3]) + i);
    float* da = tile.At(op.out[0]) + unit.at;
    float* dprevious = tile.At(op.out[1]) + i;
    if (op.cell == CellKind::kLstm) {
      const LstmUnit lstm(unit);
      const float dc =
          Load(tile.At(op.in[4]) + i) + dh * lstm.o.value * lstm.squashed.slope;
      Store(da, dc * lstm.g.value * lstm.i.slope);
      Store(da + n, dc * unit.previous * lstm.f.slope);
      Store(da + 2 * n, dc * lstm.i.value * lstm.g.slope);
      Store(da + 3 * n, dh * lstm.squashed.value * lstm.o.slope);
      Store(dprevious, dc * lstm.f.value);
      return;
    }
    const GruUnit gru(op.cell, unit);
    const float dn = dh * (1 - gru.z.value) * gru.n.slope;
    const float dr = dn * gru.u * gru.r.slope;
    const float dz = dh * (unit.previous - gru.n.value) * gru.z.slope;
    float* du = tile.At(op.out[2]) + unit.at;
    Store(da, dr);
    Store(da + n, dz);
    Store(da + 2 * n, dn);
    Store(du, dr);
    Store(du + n, dz);
    Store(du + 2 * n, dn * gru.r.value);
    Store(dprevious, dh * gru.z.value);
  });
}

}  // namespace
}  // namespace reflexd::cuda
