"""Takes a source through the stages: read, run, record, check and export."""

import base64
import contextlib
import json
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch

from reflexd.convert import _modules, _pt2, _rl_games, _rsl_rl, _sb3, _torchscript
from reflexd.convert._annotations import Converted
from reflexd.convert._capture import capture
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._example import check_program, make_example
from reflexd.convert._kinds import LEGACY_NUMBER, Kind, checked_kind_of, is_lerobot
from reflexd.convert._memory import Memory
from reflexd.convert._onnx_file import UnsupportedOperatorError, state_names, to_onnx
from reflexd.convert._options import Options
from reflexd.convert._pickles import load_checkpoint, load_pickle
from reflexd.convert._policy import Policy
from reflexd.convert._program import Program
from reflexd.convert.lerobot import convert_folder

# PyTorch's exporter keeps its settings in globals.
_ONE_AT_A_TIME = threading.Lock()
# The server keeps 64 MiB of attachments in base64.
_MAX_ATTACHMENT_BYTES = 46 << 20


def _read_checkpoint(path: Path, options: Options) -> Policy:
    with path.open("rb") as file:
        start = file.read(16)
        file.seek(0)
        is_plain_pickle = start.startswith(b"\x80") and LEGACY_NUMBER not in start
        saved = load_pickle(file.read()) if is_plain_pickle else load_checkpoint(file)
    if isinstance(saved, dict):
        for reader in (_rsl_rl, _rl_games):
            if reader.recognizes(saved):
                policy: Policy = reader.read(saved, path, options)
                return policy
    keys = ", ".join(map(repr, list(saved)[:4])) if isinstance(saved, dict) else ""
    raise ConversionError(
        f"it holds {f'the keys {keys}' if keys else 'no dictionary'}, so it is no "
        "checkpoint of rsl_rl or rl_games, and weights alone do not tell the network; "
        "load them into your module in Python, and pass that to reflexd.convert"
    )


def _read_file(path: Path, options: Options) -> Policy:
    kind = checked_kind_of(path)
    reader = {
        Kind.TORCHSCRIPT: _torchscript.read,
        Kind.PT2: _pt2.read,
        Kind.SB3: _sb3.read,
        Kind.CHECKPOINT: _read_checkpoint,
    }[kind]
    try:
        return reader(path, options)
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(
            f"it cannot be read as {kind.value} ({brief(error)}); if it is whole, load "
            "it with the code that saved it, and pass the module to reflexd.convert"
        ) from error


def _note_first_states(policy: Policy, program: Program) -> None:
    """A state that is not zero may have been saved in mid-episode."""
    pairs = zip(state_names(policy, program), program.states, strict=True)
    if used := [name for name, state in pairs if state.initial.any()]:
        policy.assumptions.append(
            f"Episodes start from the module's values of {', '.join(used[:8])}, which "
            "are not zero. If a run left them there, as tracing does, reset the module "
            "and save it again."
        )


def _export(policy: Policy) -> onnx.ModelProto:
    try:
        example = make_example(policy)
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(
            f"its network does not run ({brief(error)}); check that its files belong "
            "together, and that it takes one robot at a time"
        ) from error
    # An operator that the exporter lacks may be made of others that it has.
    missing: dict[str, UnsupportedOperatorError] = {}
    while True:
        try:
            program = capture(policy, example.inputs_at(0, 0), set(missing))
            check_program(program, example, policy.outputs)
            model = to_onnx(policy, program, example)
            break
        except UnsupportedOperatorError as error:
            if missing.setdefault(error.name, error) is not error:
                raise next(iter(missing.values())) from None
        except Exception as error:
            if missing:
                raise next(iter(missing.values())) from None
            if isinstance(error, ConversionError):
                raise
            raise ConversionError(
                f"its step cannot be recorded ({brief(error)}); compute with dense "
                "tensors and PyTorch's own operators only"
            ) from error
    _note_first_states(policy, program)
    policy.notices.append(
        f"The example comes from the converter's own rebuilding of the {policy.source} "
        "network. It shows that the upload is intact, not that the trainer agrees."
        if policy.rebuilt
        else f"The example comes from running the {policy.source} itself."
    )
    return model


def _attachments(policy: Policy) -> dict[str, str]:
    """A policy is served even if what only learning needs cannot be kept."""
    entries = {}
    room = _MAX_ATTACHMENT_BYTES
    for name, attached in policy.attachments.items():
        try:
            data = _converted(attached, {}).finish()
            if len(data) > room:
                raise ConversionError(f"it has over {_MAX_ATTACHMENT_BYTES >> 20} MiB")
        except ConversionError as error:
            policy.notices.append(f"The {name} is left out: {error}.")
            continue
        room -= len(data)
        entries[f"attachment.{name}"] = base64.b64encode(data).decode()
    return entries


def _converted(policy: Policy, entries: dict[str, str]) -> Converted:
    model = _export(policy)
    return Converted(model, policy.source, policy.assumptions, policy.notices, entries)


def _convert(policy: Policy) -> Converted:
    converted = _converted(policy, {"action": policy.outputs[0]})
    converted.entries.update(_attachments(policy))
    if policy.noise is not None:
        converted.entries["noise"] = json.dumps(policy.noise)
    return converted


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """More would only wait for each other, and change the example's last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def run(source: object, options: Options) -> Converted:
    """Leaves the source, and PyTorch's random numbers, as they were."""
    with (
        _ONE_AT_A_TIME,
        _one_thread(),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # They tell of deprecations within PyTorch.
        if isinstance(source, Path) and is_lerobot(source):
            return convert_folder(source, options)
        if isinstance(source, Path):
            return _convert(_read_file(source, options))
        if not isinstance(source, torch.nn.Module):
            raise TypeError(
                f"the source is a {type(source).__name__}; give a path or a "
                "torch.nn.Module"
            )
        with Memory(source).restoring():
            return _convert(_modules.read_module(source, options))
