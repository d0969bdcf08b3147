"""ACT's step, from LeRobot's modules."""

from collections.abc import Sequence

import onnx
import torch

from reflexd.convert._annotations import annotate_states
from reflexd.convert._example import Example
from reflexd.convert._onnx_file import add_example
from reflexd.convert.lerobot._checkpoint import Checkpoint, Tensors
from reflexd.convert.lerobot._network import Network


class Act(Network):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.has_state = self.config.temporal_ensemble_coeff is not None
        self._states: Tensors = {}
        if self.has_state:
            ticks, width = self.config.chunk_size, self.config.action_feature.shape[0]
            self._states = {
                "ensemble_sums": torch.zeros(1, ticks, width),
                "ensemble_weights": torch.zeros(1, ticks, 1),
                "ensemble_counts": torch.zeros(1, ticks, 1),
            }
            self.notices.append(
                "It ensembles its chunks over time, so it gives one action a step. "
                "Call a plain session at every tick."
            )
        else:
            self.entries["chunk"] = str(self.config.n_action_steps)
            self.notices.append(
                f"It gives a chunk of {self.config.n_action_steps} actions. Play it "
                "with chunk_session."
            )

    def _chunk(self, batch: Tensors) -> torch.Tensor:
        """ACT.forward, which would be exported with a slice for each image token."""
        model, config = self.checkpoint.policy.model, self.config
        tokens = [model.encoder_latent_input_proj(torch.zeros(1, config.latent_dim))]
        if config.robot_state_feature:
            state = batch["observation.state"]
            tokens.append(model.encoder_robot_state_input_proj(state))
        if config.env_state_feature:
            state = batch["observation.environment_state"]
            tokens.append(model.encoder_env_state_input_proj(state))
        # From here on, each is [tokens, 1, width].
        tokens = [token[None] for token in tokens]
        places = [model.encoder_1d_feature_pos_embed.weight[:, None]]
        for key in config.image_features:
            features = model.backbone(batch[key])["feature_map"]
            for parts, module in (
                (tokens, model.encoder_img_feat_input_proj),
                (places, model.encoder_cam_feat_pos_embed),
            ):
                parts.append(module(features).flatten(2).permute(2, 0, 1))
        place = torch.cat(places)
        decoded = model.decoder(
            torch.zeros(config.chunk_size, 1, config.dim_model),
            model.encoder(torch.cat(tokens), pos_embed=place),
            encoder_pos_embed=place,
            decoder_pos_embed=model.decoder_pos_embed.weight[:, None],
        )
        return model.action_head(decoded.transpose(0, 1))

    def _step(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """From the inputs and the states to the action and the next states."""
        count, finish = len(self.input_names), self.checkpoint.postprocessor
        chunk = self._chunk(self.checkpoint.preprocess(values[:count]))
        if not self.has_state:
            return (finish(chunk[:, : self.config.n_action_steps]),)
        # A tick's action is a weighted mean of all that were planned for it.
        sums, weights, counts = values[count:]
        weight = torch.exp(-self.config.temporal_ensemble_coeff * counts)
        states = sums + weight * chunk, weights + weight, counts + 1
        shifted = [torch.cat([x[:, 1:], torch.zeros_like(x[:, :1])], 1) for x in states]
        return finish(states[0][:, 0] / states[1][:, 0]), *shifted

    def run(
        self, steps: Sequence[Sequence[torch.Tensor]], noises: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        actions, states = [], list(self._states.values())
        for inputs in steps:
            action, *states = self._step(*inputs, *states)
            actions.append(action)
        return actions

    def to_onnx(self, example: Example) -> onnx.ModelProto:
        model = self._export(
            self._step,
            [*example.inputs_at(0, 0), *self._states.values()],
            [*self.input_names, *self._states],
            ["action", *(f"next_{name}" for name in self._states)],
        )
        annotate_states(model, self._states)
        add_example(model, example)
        return model
