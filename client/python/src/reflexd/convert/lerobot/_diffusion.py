"""Diffusion Policy's step, from LeRobot's modules, with its sampler as an ONNX Loop."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper

from reflexd.convert._annotations import annotate
from reflexd.convert._example import Example
from reflexd.convert._onnx_file import add_example
from reflexd.convert.lerobot._checkpoint import Checkpoint
from reflexd.convert.lerobot._network import Network

# The values that pass between the three exported parts. No port has such a name.
_CONDITION, _NOISE, _PRIOR, _RESULT = ":condition", ":noise", ":prior", ":result"
_TURN, _SAMPLE, _NEXT = ":turn", ":sample", ":next"


class _ResizeAndCrop(torch.nn.Module):
    """DiffusionRgbEncoder's transforms, since torchvision's cannot be exported."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        old = next(iter(config.image_features.values())).shape[1:]
        new = config.resize_shape or old
        self.resizes = config.resize_shape is not None
        if self.resizes:
            self.register_buffer("rows", self._matrix(old[0], new[0]))
            self.register_buffer("columns", self._matrix(old[1], new[1]).T.contiguous())
        self.window = []
        for whole, kept in zip(new, config.crop_shape or new, strict=True):
            start = round((whole - kept) / 2)
            self.window.append(slice(start, start + kept))

    @staticmethod
    def _matrix(old: int, new: int) -> torch.Tensor:
        """An antialiased resize of one axis, which the server has no layer for."""
        return torch.nn.functional.interpolate(
            torch.eye(old)[None, None], (new, old), mode="bilinear", antialias=True
        )[0, 0]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.resizes:
            images = self.rows @ (images @ self.columns)
        return images[:, :, self.window[0], self.window[1]]


def _schedule(scheduler: Any, config: Any) -> torch.Tensor:
    """A row for each denoising step, with what `Diffusion._denoise` unpacks."""
    steps = config.num_inference_steps
    scheduler.set_timesteps(steps)
    rows = []
    for t in scheduler.timesteps:
        is_ddpm = config.noise_scheduler_type == "DDPM"
        stride = config.num_train_timesteps // steps
        before = scheduler.previous_timestep(t) if is_ddpm else t - stride
        # The shares of the signal in the variance, at this step and after it.
        now = scheduler.alphas_cumprod[t]
        then = scheduler.alphas_cumprod[before] if before >= 0 else torch.tensor(1.0)
        if is_ddpm:
            beta = 1 - now / then
            of_clean = then**0.5 * beta / (1 - now)
            of_rest = (now / then) ** 0.5 * (1 - then) / (1 - now)
            of_noise = ((1 - then) / (1 - now) * beta) ** 0.5
        else:
            of_clean, of_rest, of_noise = then**0.5, (1 - then) ** 0.5, 0
        row = (t, now**0.5, (1 - now) ** 0.5, of_clean, of_rest, of_noise)
        rows.append([float(x) for x in row])
    return torch.tensor(rows)


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """Keeps the names inside one part apart from those of the others."""
    ports = {"", *(port.name for port in (*graph.input, *graph.output))}
    for tensor in graph.initializer:
        tensor.name = prefix + tensor.name
    for node in graph.node:
        node.name = prefix + node.name
        for names in (node.input, node.output):
            names[:] = [x if x in ports else prefix + x for x in names]


def _constant(name: str, value: int) -> onnx.NodeProto:
    tensor = helper.make_tensor(name, onnx.TensorProto.INT64, [], [value])
    return helper.make_node("Constant", [], [name], value=tensor)


def _loop(body: onnx.GraphProto, turns: int) -> list[onnx.NodeProto]:
    """The body reads its weights, the condition and the noise from the outer graph."""
    turn, sample = body.input[:2]
    going, still = (
        helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, [])
        for name in (":going", ":still_going")
    )
    nodes = [*body.node, helper.make_node("Identity", [going.name], [still.name])]
    graph = helper.make_graph(
        nodes, "denoise", [turn, going, sample], [still, body.output[0]]
    )
    return [
        _constant(":turns", turns),
        helper.make_node("Loop", [":turns", "", _PRIOR], [_RESULT], body=graph),
    ]


class Diffusion(Network):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, self._model = self.config, checkpoint.policy.diffusion
        self._schedule = _schedule(self._model.noise_scheduler, config)
        if config.image_features:
            self._framing = _ResizeAndCrop(config)
        self._is_ddpm = config.noise_scheduler_type == "DDPM"
        steps, ticks = len(self._schedule), config.n_obs_steps
        self.history = (ticks,)
        # The sample to start from, and for DDPM what each step adds.
        draws = 1 + steps if self._is_ddpm else 1
        self.noise_shape = (draws, 1, config.horizon, config.action_feature.shape[0])
        played = min(config.n_action_steps, config.horizon - ticks + 1)
        self.entries = {"chunk": str(played), "observation_history": str(ticks)}
        self.notices.append(
            f"It reads the last {ticks} ticks, takes {steps} "
            f"{config.noise_scheduler_type} steps, and gives a chunk of {played} "
            "actions. Play it with chunk_session, which takes one tick at a time."
        )

    def _encode(self, *inputs: torch.Tensor) -> torch.Tensor:
        """DiffusionModel's conditioning, without stacking the cameras' frames."""
        batch = self.checkpoint.preprocess([ticks[0] for ticks in inputs])
        features = [batch["observation.state"]]
        for number, key in enumerate(self.config.image_features):
            encoder = self._model.rgb_encoder
            if self.config.use_separate_rgb_encoder_per_camera:
                encoder = encoder[number]
            seen = encoder.backbone(self._framing(batch[key]))
            features.append(encoder.relu(encoder.out(encoder.pool(seen).flatten(1))))
        if self.config.env_state_feature:
            features.append(batch["observation.environment_state"])
        return torch.cat(features, -1).reshape(1, -1)

    def _denoise(
        self,
        turn: torch.Tensor,
        sample: torch.Tensor,
        condition: torch.Tensor,
        noise: torch.Tensor,
    ) -> torch.Tensor:
        """One step of the scheduler, whose own code branches on the step."""
        row = self._schedule.index_select(0, turn.reshape(1))
        t, signal, spread, of_clean, of_rest, of_noise = row.unbind(1)
        predicted = self._model.unet(sample, t, global_cond=condition)
        if self.config.prediction_type == "epsilon":
            clean, epsilon = (sample - spread * predicted) / signal, predicted
        else:
            clean, epsilon = predicted, (sample - signal * predicted) / spread
        if self.config.clip_sample:
            bound = self.config.clip_sample_range
            # The same as clamp, whose bounds would be exported as doubles.
            clean = torch.nn.functional.hardtanh(clean, -bound, bound)
        if not self._is_ddpm:
            return of_clean * clean + of_rest * epsilon
        added = noise.index_select(0, turn.reshape(1) + 1)[0]
        return of_clean * clean + of_rest * sample + of_noise * added

    def _finish(self, sample: torch.Tensor) -> torch.Tensor:
        """The horizon starts at the oldest observation, and a chunk at the newest."""
        start = self.config.n_obs_steps - 1
        played = sample[:, start : start + self.config.n_action_steps]
        return self.checkpoint.postprocessor(played)

    def run(
        self, steps: Sequence[Sequence[torch.Tensor]], noises: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        actions = []
        for inputs, noise in zip(steps, noises, strict=True):
            sample, condition = noise[0], self._encode(*inputs)
            for turn in torch.arange(len(self._schedule)):
                sample = self._denoise(turn, sample, condition, noise)
            actions.append(self._finish(sample))
        return actions

    def to_onnx(self, example: Example) -> onnx.ModelProto:
        inputs = example.inputs_at(0, 0)
        model = self._export(self._encode, inputs, self.input_names, [_CONDITION])
        graph = model.graph
        width = graph.output[0].type.tensor_type.shape.dim[1].dim_value
        noise = torch.zeros(self.noise_shape)
        sample = noise[0].clone()
        body = self._export(
            self._denoise,
            [torch.tensor(0), sample, torch.zeros(1, width), noise],
            [_TURN, _SAMPLE, _CONDITION, _NOISE],
            [_NEXT],
        ).graph
        ending = self._export(self._finish, [sample], [_RESULT], ["action"]).graph
        for part, prefix in ((body, "denoise/"), (ending, "finish/")):
            _add_prefix(part, prefix)
            graph.initializer.extend(part.initializer)
        # With only one random node, the example can know the server's numbers.
        graph.node.extend(
            [
                helper.make_node("RandomNormal", [], [_NOISE], shape=self.noise_shape),
                _constant(":first", 0),
                helper.make_node("Gather", [_NOISE, ":first"], [_PRIOR]),
                *_loop(body, len(self._schedule)),
                *ending.node,
            ]
        )
        graph.output[0].CopyFrom(ending.output[0])
        add_example(model, example)
        annotate(model, {"example.noise": "keyed"})
        return model
