"""Writes this folder's files with NumPy and h5py."""

import pickle
from pathlib import Path

import h5py
import numpy as np

HERE = Path(__file__).parent


def write_arrays() -> None:
    ramp = np.arange(24).reshape(2, 3, 4)
    quarters = ramp / 4 - 2
    types = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    by_kind = {"f": quarters, "i": ramp - 12, "u": ramp + 200}
    arrays = {
        f"{code} {name} {order}": by_kind[code[0]].astype(mark + code, order=order)
        for code in types
        for name, mark, order in [("little", "<", "C"), ("big", ">", "F")]
    }
    np.savez_compressed(HERE / "types.npz", **arrays)
    np.save(HERE / "fortran.npy", np.asfortranarray(quarters, dtype=">f4"))
    with open(HERE / "version3.npy", "wb") as file:
        np.lib.format.write_array(file, quarters, version=(3, 0))
    np.savez(
        HERE / "mixed.npz",
        halves=np.array([6e-8, 65504, -np.inf], dtype="f2"),
        objects=np.array([{}, None]),
        records=np.zeros(1, dtype=[("x", "f4")]),
        complex=np.zeros(1, dtype="c8"),
        empty=np.zeros((0, 2)),
        **{"größe": np.array([True, False])},
    )
    (HERE / "list.pickle").write_bytes(pickle.dumps([1.0]))


def write_samples() -> None:
    samples = np.random.default_rng(1).normal([1e8, -3], [0.01, 2], (20, 2))
    np.save(HERE / "samples.npy", samples)
    np.savetxt(HERE / "samples.txt", samples, header="position angle")
    exact = samples.astype(np.longdouble)
    np.savez(
        HERE / "samples.npz",
        samples=samples,
        mean=exact.mean(0).astype("f8"),
        variance=exact.var(0, ddof=1).astype("f8"),
    )


def write_state() -> None:
    """Three rows for a standardize, a GRU of 16, a dense layer and a head."""
    with h5py.File(HERE / "state.h5", "w") as file:
        layers = [file.create_group(f"layers/{i}") for i in range(4)]
        layers[1]["state"] = np.arange(48, dtype="f4").reshape(3, 16) / 64
        layers[1]["step"] = np.array([5, 0, 2**40 + 1], dtype="u8")


if __name__ == "__main__":
    write_arrays()
    write_samples()
    write_state()
