"""Modules that bring their own computation: live, as TorchScript, and as .pt2."""

import collections
import copy
import zipfile

import numpy as np
import pytest
import torch
from convert_support import (
    ROBOTS,
    assert_refused,
    assert_serves,
    layer_types,
    observations,
)
from torch import Tensor, nn
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

import reflexd

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's, of TorchScript's end.


class History(nn.Module):
    """Shifts its frames in place, and feeds its last action back."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frames", torch.zeros(1, 4, 6))
        self.register_buffer("last_action", torch.full((1, 3), 0.5))
        self.head = nn.Linear(27, 3)

    def forward(self, x):
        self.frames[:, :-1] = self.frames[:, 1:].clone()
        self.frames[:, -1] = x
        action = self.head(torch.cat([self.frames.flatten(1), self.last_action], 1))
        self.last_action.copy_(action.tanh())
        return action


class Views(nn.Module):
    """Writes through views that were taken earlier, and into its input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.ones(2, 6))
        self.head = nn.Sequential(
            nn.Linear(12, 8), nn.ELU(0.5, inplace=True), nn.Linear(8, 3)
        )

    def forward(self, x):
        flat = self.memory.view(1, 12)
        x[:, 1::2] *= 0.25
        x[:, [0, 2]] = x[:, [2, 0]]
        self.memory.mul_(0.5)
        self.memory.t()[::2, 1] += x[0, :3]
        self.memory[0].add_(x[0].clamp(-2, 2))
        result = torch.zeros(1, 5)
        result[:, 1:4] = self.head(flat)
        result[:, 4] = 7.0
        return result


class Recurrent(nn.Module):
    """Assigns its states anew, in two stacked layers and a cell."""

    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(6, 8, 2), nn.LSTMCell(8, 5)
        self.register_buffer("hidden", torch.randn(2, 1, 8))
        self.register_buffer("h", torch.zeros(1, 5))
        self.register_buffer("c", torch.zeros(1, 5))

    def forward(self, x):
        y, hidden = self.gru(x.unsqueeze(0), self.hidden)
        h, c = self.cell(y[0], (self.h, self.c))
        self.hidden = hidden
        self.h = h
        self.c = c
        return h


class Clock(nn.Module):
    """Counts in integers, under no_grad, and writes a ring buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("tick", torch.zeros(1, dtype=torch.long))
        self.register_buffer("ring", torch.zeros(3, 6))
        self.head = nn.Linear(19, 2)

    def forward(self, x):
        with torch.no_grad():
            self.ring.index_copy_(0, self.tick % 3, x)
            self.tick += 1
        phase = torch.sin(self.tick * 0.3).view(1, 1)
        return self.head(torch.cat([self.ring.view(1, -1), phase], 1))


class Attention(nn.Module):
    """Has dropout and a batch norm, and a norm that the exporter lacks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 24), nn.Dropout(0.5))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm = nn.RMSNorm(8, 1e-5)

    def forward(self, x):
        return self.norm(self.block(self.embed(x).view(1, 3, 8))).mean(1)


class Branches(nn.Module):
    """Fills its history at the first step, and has a second gait."""

    def __init__(self):
        super().__init__()
        self.register_buffer("started", torch.tensor(False))
        self.register_buffer("previous", torch.zeros(1, 6))
        self.walk, self.run = nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        assert not torch.isnan(x).any()
        if not self.started:
            self.previous.copy_(x)
            self.started.fill_(True)
        change = x - self.previous / 2
        self.previous.copy_(x)
        if x[0, 0] > 0.5:
            return self.run(change)
        return self.walk(change)


class Cond(nn.Module):
    def __init__(self):
        super().__init__()
        self.walk, self.run = nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        return torch.cond(
            x.sum() > 3, lambda x: self.run(x), lambda x: self.walk(x), (x,)
        )


class PythonState(nn.Module):
    """Keeps its state where only a live module can."""

    def __init__(self):
        super().__init__()
        self.lstm, self.state = nn.LSTM(12, 4), None
        self.frames = collections.deque([torch.zeros(1, 6)] * 2, maxlen=2)

    def forward(self, x):
        self.frames.append(x)
        y, self.state = self.lstm(torch.cat(list(self.frames), 1)[None], self.state)
        return y[0]


class Stateless(nn.Module):
    """Runs a recurrent layer from zero at every step, and has no batch axis."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 4)

    def forward(self, x):
        return self.gru(torch.cat([x[:2], x[2:]]).view(1, 1, 6))[0].view(4)


def run(module, inputs, batch_axis=True):
    """PyTorch's own results, for each robot on a fresh copy."""
    results = []
    for robot in range(ROBOTS):
        own = copy.deepcopy(module).eval()
        rows = torch.tensor(inputs[:, robot])
        with torch.no_grad():
            results.append(
                [own(x[None])[0].clone() if batch_axis else own(x) for x in rows]
            )
    return np.array(results).swapaxes(0, 1)


def saved(module, form, folder, example=None, **export_options):
    example = torch.zeros(1, 6) if example is None else example
    path = folder / "policy"
    if form == "script":
        script(module).save(path)
    elif form == "trace":
        trace(module.eval(), example, check_trace=False).save(path)
    else:
        program = torch.export.export(module.eval(), (example,), **export_options)
        with path.open("wb") as file:
            torch.export.save(
                program.run_decompositions({}) if form == "functional" else program,
                file,
            )
    return path


FORMS = {
    History: "live script pt2 functional",
    Views: "live script pt2 functional",
    Recurrent: "live script",
    Clock: "live script pt2",
    Attention: "live script trace pt2",
    Branches: "live script",
    Cond: "pt2",
    PythonState: "live",
}


@pytest.mark.parametrize(
    "kind, form",
    [(kind, form) for kind, forms in FORMS.items() for form in forms.split()],
)
def test_a_module_matches_pytorch(kind, form, client, upload, tmp_path):
    module, inputs = kind(), observations(6)
    reference = copy.deepcopy(module)
    if kind is Cond:  # Calling torch.cond would compile it.
        reference.forward = None
        walk, fast = run(module.walk, inputs), run(module.run, inputs)
        expected = np.where(inputs.sum(2, keepdims=True) > 3, fast, walk)
    else:
        expected = run(reference, inputs)
    if form == "live":
        file = reflexd.convert(module, example_inputs=torch.zeros(1, 6))
    else:
        file = reflexd.convert(saved(module, form, tmp_path))
    assert_serves(client, upload(file), inputs, expected)


def test_a_live_module_is_left_as_it_was():
    module = nn.Sequential(History(), nn.Dropout())
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    first = reflexd.convert(module, input_shape=6)
    assert all(part.training for part in module.modules())
    assert torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(x, before[k]) for k, x in module.state_dict().items())
    module(torch.zeros(1, 6)).sum().backward()  # It can still be trained.
    module.load_state_dict(before)
    assert reflexd.convert(module, input_shape=6) == first


def test_no_batch_axis_and_no_memory_to_lose(client, upload, tmp_path):
    module, inputs = Stateless(), observations(6)
    name = upload(saved(module, "script", tmp_path))
    assert_serves(client, name, inputs, run(module, inputs, batch_axis=False))
    assert not client.models.get(name).states


class Exporter(nn.Module):
    """As Isaac Lab's exporter has it: a counted normalizer, a memory and a reset."""

    def __init__(self):
        super().__init__()
        from rsl_rl.modules import EmpiricalNormalization

        self.normalizer, self.rnn = EmpiricalNormalization(6), nn.GRU(6, 4)
        self.normalizer.update(torch.randn(50, 6) * 3 + 1)
        self.register_buffer("hidden_state", torch.zeros(1, 1, 4))

    def forward(self, x):
        y, h = self.rnn(self.normalizer(x).unsqueeze(0), self.hidden_state)
        self.hidden_state[:] = h
        return y.squeeze(0)

    @torch.jit.export
    def reset(self):
        self.hidden_state[:] = 0.0


def test_a_module_saved_in_mid_episode_starts_afresh(client, upload, tmp_path):
    module, inputs = Exporter(), observations(6)
    expected = run(module, inputs)
    module.hidden_state += 1
    name = upload(saved(module, "script", tmp_path))
    assert_serves(client, name, inputs, expected)
    assert layer_types(client, name) == ["standardize", "gru"]
    assert "reset() leaves" in client.models.get(name).notices[0]
    options = client.models.get(name).layers[0].options
    assert float(options["running_rows"]) == 50
    assert float(options["epsilon"]) == pytest.approx(0.01)


class Explicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 4, 2)

    def forward(self, obs: Tensor, hidden: Tensor):
        y, hidden = self.gru(obs[None], hidden)
        return y[0], hidden, y[0].sum(1)


def test_a_state_that_is_passed_in_and_out(client, upload, tmp_path):
    module, inputs = Explicit(), observations(6)
    path = saved(module, "script", tmp_path)
    assert_refused(path, "--input-shape obs=SHAPE --input-shape hidden=SHAPE", tmp_path)
    shapes = {"hidden": [2, 1, 4], "obs": [6]}
    assert_refused(
        path,
        "pairs 8 values with 1",
        tmp_path,
        input_shape=shapes,
        state={"hidden": "output_2"},
    )
    name = upload(
        reflexd.convert(path, input_shape=shapes, state={"hidden": "output_1"})
    )
    assert_serves(client, name, inputs, module.gru(torch.tensor(inputs))[0].detach())
    assert [port.name for port in client.models.get(name).outputs] == [
        "action",
        "output_2",
    ]


class Camera(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)
        )
        self.task = nn.Embedding(3, 2)

    def forward(self, batch):
        action = self.eye(batch["image"].float() / 255) + self.task(batch["task"][:, 0])
        return {"value": action.sum(1), "action": action}


def test_dictionaries_of_pixels_and_indices(client, upload):
    module = Camera()
    example = {
        "image": torch.randint(256, (5, 3, 8, 8), dtype=torch.uint8),
        "task": torch.randint(3, (5, 1)),
        "unread": torch.zeros(5, 2),
    }
    name = upload(reflexd.convert(module, example_inputs=example))
    inputs = {key: x[None].numpy() for key, x in example.items()}
    assert_serves(client, name, inputs, module(example)["action"].detach()[None])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_widths_of_float(dtype, client, upload, tmp_path):
    module, inputs = (
        nn.Sequential(nn.Linear(6, 3), nn.Tanh()).to(dtype),
        observations(6),
    )
    name = upload(saved(module, "script", tmp_path))
    assert_serves(client, name, inputs, run(module.float(), inputs))


class Halved(nn.Module):
    """Casts its input itself, and keeps a state that is no buffer."""

    def __init__(self, dtype):
        super().__init__()
        self.head, self.dtype = nn.Linear(6, 3), dtype
        self.last = torch.zeros(1, 3, dtype=dtype)

    def forward(self, x):
        self.last.mul_(0.5).add_(self.head(x.to(self.dtype)))
        return self.last.float()


@pytest.mark.parametrize("form", ["live", "script", "frozen"])
def test_code_in_16_bits_runs_in_32(form, client, upload, tmp_path):
    source, inputs = Halved(torch.float16).half().eval(), observations(6)
    reference = Halved(torch.float32)
    reference.load_state_dict(source.state_dict())
    if form != "live":
        scripted, source = script(source), tmp_path / "policy.pt"
        (freeze(scripted) if form == "frozen" else scripted).save(source)
    name = upload(reflexd.convert(source))
    assert_serves(client, name, inputs, run(reference, inputs))


class Window(nn.Module):
    """Takes any number of frames, with or without a batch axis."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 4, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0][..., -1, :]


@pytest.mark.parametrize("form", ["live", "trace", "pt2"])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_history_is_not_taken_for_a_batch(is_fixed, form, client, upload, tmp_path):
    module = nn.Sequential(nn.Flatten(0), nn.Linear(24, 3)) if is_fixed else Window()
    example, inputs = torch.zeros(4, 6), observations(4, 6)
    if form == "live":
        file = reflexd.convert(module, example_inputs=example)
    else:
        file = saved(module, form, tmp_path, example)
    assert_serves(client, upload(file), inputs, run(module, inputs, batch_axis=False))


def test_a_number_of_frames_that_is_open_is_asked_for(tmp_path):
    layer = nn.Linear(6, 2)
    module = Function(lambda _, x: layer(x[:, :, :].mean(1)))
    module.layer = layer
    assert_refused(module, "any number of frames.*--input-shape 10,6", tmp_path)


class Paired(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4)

    def forward(self, obs: Tensor, memory: tuple[Tensor, Tensor]):
        y, memory = self.lstm(obs[None], memory)
        return y[0], memory


@pytest.mark.parametrize("form", ["live", "script"])
def test_a_state_that_is_passed_as_a_tuple(form, client, upload, tmp_path, caplog):
    source = module = Paired()
    options = {"example_inputs": (torch.zeros(1, 6), (torch.zeros(1, 1, 4),) * 2)}
    if form == "live":
        reflexd.convert(source, **options)
        assert "--state memory_0=output_1 --state memory_1=output_2" in caplog.text
    else:
        source = saved(module, form, tmp_path)
        assert_refused(source, "--input-shape memory_1=SHAPE", tmp_path)
        shapes = {"obs": [6], "memory_0": [1, 1, 4], "memory_1": [1, 1, 4]}
        options = {"input_shape": shapes}
    state, inputs = {"memory_0": "output_1", "memory_1": "output_2"}, observations(6)
    name = upload(reflexd.convert(source, state=state, **options))
    assert_serves(client, name, inputs, module.lstm(torch.tensor(inputs))[0].detach())


def test_a_state_that_tracing_left_behind_is_told_of(client, upload, tmp_path, caplog):
    module, inputs = Clock(), observations(6)
    reflexd.convert(saved(module, "script", tmp_path))
    assert "not zero" not in caplog.text
    name = upload(saved(module, "trace", tmp_path))  # It also steps the module.
    assert "tick, which are not zero" in caplog.text
    assert_serves(client, name, inputs, run(module, inputs))


class Keyed(nn.Module):
    def forward(self, seen: dict[str, Tensor]):
        return seen["joints"] * 2


def test_a_refusal_of_torchscript_names_its_cause(tmp_path):
    path = saved(nn.Linear(6, 3), "script", tmp_path)
    assert_refused(path, r"\(1x5 and 6x3\)", tmp_path, input_shape=5)
    assert_refused(saved(Keyed(), "script", tmp_path), "KEY=SHAPE", tmp_path)
    assert_refused(nn.Linear(6, 3), "is a str", tmp_path, example_inputs="obs")
    rounds = Function(
        lambda _, x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize()
    )
    assert_refused(rounds, "before quantizing", tmp_path, input_shape=6)


@pytest.mark.parametrize("form", ["trace", "pt2"])
def test_a_file_made_with_several_rows(form, client, upload, tmp_path):
    module, inputs = nn.Sequential(nn.Flatten(), nn.Linear(6, 3)), observations(2, 3)
    dynamic = {"dynamic_shapes": [{0: torch.export.Dim("rows")}]}
    path = saved(module, form, tmp_path, torch.zeros(5, 2, 3), **dynamic)
    assert_serves(client, upload(path), inputs, run(module, inputs))


class NamesItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(7, 2)

    def forward(self, x):
        one = torch.ones(1, 1, device=torch.device("cpu"))
        return self.head(torch.cat([x.to(torch.device("cpu")), one], 1))


@pytest.mark.parametrize("form", ["script", "trace", "pt2"])
def test_a_file_from_a_gpu(form, client, upload, tmp_path):
    module, inputs = NamesItsDevice(), observations(6)
    moved, changes = tmp_path / "gpu", 0
    with (
        zipfile.ZipFile(saved(module, form, tmp_path)) as old,
        zipfile.ZipFile(moved, "w") as new,
    ):
        for name in old.namelist():
            data = old.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
            if name.endswith((".py", ".json")):
                data = data.replace(b'"cpu"', b'"cuda"')
            changes += data != old.read(name)
            new.writestr(name, data)
    assert changes >= 2
    assert_serves(client, upload(moved), inputs, run(module, inputs))


class Slices(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(x[:, -4:])


def test_a_width_that_is_open_is_asked_for(client, upload, tmp_path):
    module, inputs = Slices(), observations(6)
    path = saved(module, "script", tmp_path)
    assert_refused(path, "several widths.*--input-shape", tmp_path)
    assert_refused(path, "does not take that input shape", tmp_path, input_shape=3)
    assert_serves(
        client,
        upload(reflexd.convert(path, input_shape=6)),
        inputs,
        run(module, inputs),
    )


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(x.view(-1, 3, 5)).mean(1)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_width_that_no_weight_has_is_found(is_frozen, client, upload, tmp_path):
    module, inputs = Frames().eval(), observations(15)
    scripted = script(module)
    (freeze(scripted) if is_frozen else scripted).save(tmp_path / "policy.pt")
    assert_serves(client, upload(tmp_path / "policy.pt"), inputs, run(module, inputs))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.log = function, 0, torch.zeros(0, 6)

    def forward(self, x):
        return self.function(self, x)


def counts(self, x):
    self.calls += 1
    return x * (self.calls > 1000)


def grows(self, x):
    self.log = torch.cat([self.log, x])
    return self.log.mean(0, keepdim=True)


def halves(self, x):
    while x.abs().max() > 1:
        x = x / 2
    return x


OUTSIDE = torch.zeros(1, 6)


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda _, x: torch.fft.rfft(x).abs(), "operator 'fft_rfft'"),
        (
            lambda _, x: torch.linalg.det(x[:, :4].view(1, 2, 2)),
            "operator '(Det|linalg_det)'",
        ),
        (lambda _, x: torch.max_pool3d(x.view(1, 1, 1, 2, 3), 1), "three dimensions"),
        (lambda _, x: x + torch.randn_like(x), "sampled at random, by 'randn_like'"),
        (lambda _, x: x * x.max().item(), "plain number"),
        (lambda _, x: x[x > -99].sum().view(1, 1), "depends on the data"),
        (lambda _, x: torch.from_numpy(x.numpy() * 2) + x, "cannot be followed"),
        (lambda _, x: OUTSIDE.add_(x) + 0, "register_buffer"),
        (lambda _, x: x / 0, "NaN or infinite"),
        (lambda _, x: x.expand(4, 6), "batch of one"),
        (lambda _, x: None, "return the action"),
        (lambda _, x: {"a": x, "b": -x}, "which is the action"),
        (counts, "calls', which is a plain int"),
        (grows, "size of 'policy.log'"),
        (halves, "loop that depends on the data"),
    ],
)
def test_what_cannot_be_served_is_refused(function, cause, tmp_path, capfd):
    assert_refused(Function(function), cause, tmp_path, input_shape=6)
    assert not capfd.readouterr().out


def test_functions_that_the_exporter_lacks(client, upload):
    def function(_, x):
        x = x.tanh() * 0.9
        return torch.cat([x.atanh(), x.cosh(), x.expm1(), x.sinh()], 1)

    module, inputs = Function(function), observations(6)
    name = upload(reflexd.convert(module, input_shape=6))
    assert_serves(client, name, inputs, run(module, inputs))


def test_a_sample_that_nothing_reads_does_no_harm(client, upload):
    module = Function(lambda _, x: (torch.randn_like(x) + x, x.tanh())[1])
    inputs = observations(6)
    assert_serves(
        client, upload(reflexd.convert(module, input_shape=6)), inputs, np.tanh(inputs)
    )
