"""Train a quantized model's scales, integers and norms to predict what the float model does.

Scales and norms change in every step. The integers move once, as the gradients up to then have
voted, and only as far as that helps on text that was held out of the training.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save_file
from torch import Tensor

from assay.checkpoint import Checkpoint, Stored
from assay.progress import note, track, warn
from assay.quantize.gptq import with_random_tokens
from assay.reference import TOKENS_PER_HEAD_CALL, StreamedModel
from assay.weights import QuantizedWeight, pack, to_fp16, unpack

State = dict[str, Tensor]

_TOKENS_PER_STEP = 1024
_RATE = 6e-4  # a scale that wanders by a hundredth already costs what training gains
_ROUNDING = 0.7  # the share of the steps before the integers move; the scales then adapt to them
_MAJORITIES = (0.9, 0.7, 0.5, 0.35)  # as shares of the votes
_MOMENTUM, _MEMORY = 0.8, 0.98  # Adam's betas
_VALUES_PER_STRIP = 1 << 18  # stays cached over an update's passes
_MOST_VOTES = 120  # they are counted in int8


@dataclass(frozen=True)
class Update:
    number: int  # from 1
    rate: float  # about how much a scale changes, as a fraction of itself
    votes: bool  # whether its gradient has a say in which integers move


def distill(
    source: Checkpoint,
    start: Checkpoint,
    tokens: NDArray[np.int64],
    steps: int,
    scratch: Path,
    device: str = "cpu",
) -> Iterator[dict[str, Stored]]:
    """Yield each layer's tensors, then the rest."""
    student, vocabulary = Student(source, start, scratch, device), source.architecture.vocabulary
    random = np.random.default_rng(1)  # other random tokens than GPTQ saw
    taught, held = _split(tokens)
    held_out = with_random_tokens(held, vocabulary, random)
    batches = _batches(taught, vocabulary, random)
    voting = range(1, int(steps * _ROUNDING) + 1)[-_MOST_VOTES:]
    before, losses = student.loss(held_out), []
    for number in track(range(1, steps + 1), "distill steps"):
        share = number / (steps + 1)
        rate = _RATE * min(1, 10 * share) * (1 + math.cos(math.pi * share)) / 2
        losses.append(student.learn(next(batches), Update(number, rate, number in voting)))
        if number % 10 == 0:
            note(f"mean KL of the last ten steps: {np.mean(losses[-10:]):.4f}")
        if number in voting[-1:]:
            _reround(student, held_out, len(voting))
    after = student.loss(held_out)
    note(f"KL on the held-out text: {before:.4g} before, {after:.4g} after")
    if not after < before:
        warn(
            f"distill did not lower the KL on held-out text ({before:.4g} to {after:.4g}). "
            "Raise calibration.samples, or use method gptq."
        )
    yield from student.finished()


def _reround(student: "Student", held_out: Tensor, votes: int) -> None:
    """Lower the majority that moves an integer, until that does harm."""
    best, lowest = None, student.loss(held_out)
    for majority in (math.ceil(share * votes) for share in _MAJORITIES):
        loss = student.loss(held_out, majority)
        note(f"a majority of {majority} in {votes} votes: KL {lowest:.4g} to {loss:.4g}")
        if loss > lowest * 1.01:
            break
        if loss < lowest:
            best, lowest = majority, loss
    if best is not None:
        student.reround(best)
    note("no integer moves" if best is None else f"integers move by a majority of {best}")


def _split(tokens: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Rows to train on and rows to hold out, none longer than a step."""
    parts = max(-(-tokens.shape[1] // _TOKENS_PER_STEP), 2 if len(tokens) == 1 else 1)
    length = tokens.shape[1] // parts
    rows = tokens[:, : parts * length].reshape(-1, length)
    count = max(1, min(len(rows) // 8, _TOKENS_PER_STEP // length))
    chosen = np.linspace(0, len(rows) - 1, count).astype(int)
    return np.delete(rows, chosen, axis=0), rows[chosen]


def _batches(
    tokens: NDArray[np.int64], vocabulary: int, random: np.random.Generator
) -> Iterator[Tensor]:
    rows = _TOKENS_PER_STEP // tokens.shape[1]
    while True:
        for chosen in np.array_split(random.permutation(len(tokens)), -(-len(tokens) // rows)):
            yield with_random_tokens(tokens[chosen], vocabulary, random)


class Student:
    """A quantized model that learns from the float one. The loss is the KL at the output.

    One layer is in memory at a time. The others wait on disk with their optimizer's state, and
    each is computed again on the way back.
    """

    def __init__(self, source: Checkpoint, start: Checkpoint, scratch: Path, device: str) -> None:
        self._source, self._start, self._scratch = source, start, scratch
        self._architecture = architecture = source.architecture
        self._model = StreamedModel(source, device)
        shapes = architecture.shapes
        self._names = [
            [name for name in shapes if name.startswith(f"{layer.name}.")]
            for layer in architecture.layers
        ]
        for index, names in enumerate(self._names):
            self._save(index, {name: self._first_state(name) for name in names})
        ends = (architecture.embedding.weight, architecture.final_norm, architecture.head.weight)
        self._pieces = {name: start.pieces(name) for name in ends}
        self._ends = {
            piece: self._moved(self._first_state(piece))
            for pieces in self._pieces.values()
            for piece in pieces
        }
        head = torch.from_numpy(source.floats(architecture.head.weight))
        self._their_head = head.to(self._model.device, self._model.quick_type)

    def learn(self, rows: Tensor, step: Update) -> float:
        """Take one step, and return the KL from before it."""
        model, architecture = self._model, self._architecture
        table, head = architecture.embedding.weight, architecture.head.weight
        aim, ends, inputs = self._forward(rows)
        norm, hidden = ends[architecture.final_norm].requires_grad_(), inputs.pop().requires_grad_()
        normed = model.normed_with(norm, hidden)
        x = normed.detach().flatten(0, 1).to(model.quick_type)
        loss, at_logits = self._compare(aim, x, ends[head])
        at_normed = (at_logits @ ends[head]).float().view_as(normed)
        gradient, at_norm = torch.autograd.grad(normed, (hidden, norm), at_normed)
        found = {head: at_logits.T @ x, architecture.final_norm: at_norm}
        del at_logits

        for index in reversed(range(len(self._names))):
            gradient = self._learn_layer(index, inputs.pop(), gradient, step)
        if not architecture.tied:
            found[table] = torch.zeros_like(ends[table])
        gradient *= architecture.embedding_scale
        found[table].index_add_(0, rows.flatten().to(x.device), gradient.flatten(0, 1).to(x.dtype))
        for name, pieces in self._pieces.items():
            states = [self._ends[piece] for piece in pieces]
            shares = torch.split(found[name], [len(state["values"]) for state in states])
            for state, share in zip(states, shares, strict=True):
                update(state, share, step)
        return loss

    def loss(self, rows: Tensor, majority: int | None = None) -> float:
        """The KL as it is, or as `reround` would leave it."""
        model, architecture = self._model, self._architecture
        aim, ends, inputs = self._forward(rows, majority)
        x = model.normed_with(ends[architecture.final_norm], inputs[-1]).flatten(0, 1)
        return self._compare(aim, x.to(model.quick_type), ends[architecture.head.weight])[0]

    def reround(self, majority: int) -> None:
        for index in range(len(self._names)):
            self._save(index, _rerounded(self._load(index), majority))
        self._ends = _rerounded(self._ends, majority)

    def _forward(
        self, rows: Tensor, majority: int | None = None
    ) -> tuple[Tensor, dict[str, Tensor], list[Tensor]]:
        """The float head's inputs, our tables and last norm, and our state before each layer."""
        model, aim = self._model, self._model.embed(rows)
        ends = {}
        for name, pieces in self._pieces.items():
            states = _rerounded({piece: self._ends[piece] for piece in pieces}, majority)
            ends[name] = torch.cat(list(self._floats(states).values()))
        table = ends[self._architecture.embedding.weight]
        inputs = [table[rows].float() * self._architecture.embedding_scale]
        for index in range(len(self._names)):
            with model.quickly():
                with model.layer(index):
                    model.advance(index, aim)
                tensors = self._floats(_rerounded(self._load(index), majority))
                inputs.append(model.call_with(index, tensors, inputs[-1]))
        return model.normed(aim).flatten(0, 1), ends, inputs

    def _compare(self, aim: Tensor, x: Tensor, head: Tensor) -> tuple[float, Tensor]:
        """The mean KL, and the gradient of its sum at the logits."""
        total, gradient = 0.0, x.new_empty(len(x), len(head))
        parts = (torch.split(t, TOKENS_PER_HEAD_CALL) for t in (aim.to(x.dtype), x, gradient))
        for theirs, ours, out in zip(*parts, strict=True):
            aim, logits = map(self._model.capped, (theirs @ self._their_head.T, ours @ head.T))
            wanted, given = (t.log_softmax(-1, dtype=torch.float32) for t in (aim, logits))
            probabilities = wanted.exp()
            total += float(probabilities.flatten() @ wanted.sub_(given).flatten())
            out.copy_(self._model.through_cap(given.exp_().sub_(probabilities), logits))
        return total / len(x), gradient

    def _learn_layer(self, index: int, x: Tensor, gradient: Tensor, step: Update) -> Tensor:
        states = self._load(index)
        tensors = {name: tensor.requires_grad_() for name, tensor in self._floats(states).items()}
        with self._model.quickly():
            y = self._model.call_with(index, tensors, x.requires_grad_())
        gradient, *found = torch.autograd.grad(y, (x, *tensors.values()), gradient)
        for state, own in zip(states.values(), found, strict=True):
            update(state, own, step)
        self._save(index, states)
        return gradient

    def finished(self) -> Iterator[dict[str, Stored]]:
        for states in chain(map(self._load, range(len(self._names))), [self._ends]):
            yield {n: finish(n, s, self._start.tensor(n)) for n, s in states.items()}

    def _first_state(self, name: str) -> State:
        offset = self._architecture.family.norm_offset if name.endswith("norm.weight") else 0.0
        return trainable(self._start.tensor(name), offset)

    def _floats(self, states: dict[str, State]) -> dict[str, Tensor]:
        return {n: floats(state, self._model.quick_type) for n, state in states.items()}

    def _moved(self, state: State) -> State:
        return {key: tensor.to(self._model.device) for key, tensor in state.items()}

    def _save(self, index: int, states: dict[str, State]) -> None:
        flat = {f"{n}/{key}": t for n, state in states.items() for key, t in state.items()}
        save_file(flat, self._scratch / f"{index}.state")

    def _load(self, index: int) -> dict[str, State]:
        states: dict[str, State] = {name: {} for name in self._names[index]}  # a file has no order
        for path, tensor in load((self._scratch / f"{index}.state").read_bytes()).items():
            name, key = path.split("/")
            states[name][key] = tensor.to(self._model.device)
        return states


def _rerounded(states: dict[str, State], majority: int | None) -> dict[str, State]:
    return {name: rerounded(state, majority) for name, state in states.items()}


def trainable(tensor: Stored, offset: float = 0.0) -> State:
    """A quantized matrix trains its scales and its integers, and a vector itself.

    `offset` is what the model adds to a vector before using it.
    """
    if not isinstance(tensor, QuantizedWeight):
        values = torch.from_numpy(np.array(tensor, None if tensor.ndim == 2 else np.float32))
        if tensor.ndim == 2:
            return {"values": values}
        return {"values": values, "offset": torch.tensor(offset)} | _adam(values)
    scales = torch.from_numpy(tensor.scales.astype(np.float32))
    integers = torch.from_numpy(np.array(unpack(tensor.blocks, tensor.bits)))
    zero_points = torch.full(scales.shape, 2 ** (tensor.bits - 1), dtype=torch.uint8)
    if tensor.zero_points is not None:
        zero_points = torch.from_numpy(np.array(tensor.zero_points))
    state = {"values": scales, "integers": integers, "zero_points": zero_points}
    state["inputs"] = torch.tensor(tensor.shape[1])  # a short last group is filled up
    if tensor.factors is not None:
        state["factors"] = torch.from_numpy(np.array(tensor.factors))
    if tensor.bits == 4:  # steps of 8 bits are too fine to matter
        state["votes"] = torch.zeros_like(integers, dtype=torch.int8)
    return state | _adam(scales)


def floats(state: State, dtype: torch.dtype) -> Tensor:
    """A matrix is in `dtype`, and a vector in fp32."""
    if "integers" not in state:
        values = state["values"]
        return values.to(dtype if values.ndim == 2 else values.dtype, copy=True)
    result = torch.empty_like(state["integers"], dtype=dtype)
    for rows in _strips(result):
        result[rows] = _levels(state, rows).mul_(state["values"][rows, :, None])
    result = result.flatten(1)[:, : int(state["inputs"])]
    return result.mul_(state["factors"]) if "factors" in state else result


def update(state: State, gradient: Tensor, step: Update) -> None:
    """`gradient` is that at the `floats`."""
    if "momentum" not in state:
        return
    if "integers" not in state:
        _descend(state, gradient, step)
        return
    integers = state["integers"]
    if "factors" in state:
        gradient = gradient * state["factors"].to(gradient.dtype)
    if missing := integers[0].numel() - gradient.shape[1]:
        gradient = torch.nn.functional.pad(gradient, (0, missing))
    gradient, at_scales = gradient.reshape(integers.shape), torch.empty_like(state["values"])
    for rows in _strips(integers):
        at_scales[rows] = _levels(state, rows).mul_(gradient[rows]).sum(-1)
        if step.votes and "votes" in state:
            signs = state["values"][rows, :, None].sign().to(torch.int8)
            state["votes"][rows].sub_(gradient[rows].sign().to(torch.int8).mul_(signs))
    _descend(state, at_scales, step)


def rerounded(state: State, majority: int | None) -> State:
    """With each integer moved one level, if its votes lean that way by `majority`.

    Following every gradient would undo GPTQ: its errors cancel only as they stand.
    """
    if majority is None or "votes" not in state:
        return state
    votes = state["votes"]
    moves = (votes >= majority).view(torch.int8) - (votes <= -majority).view(torch.int8)
    integers = moves.add_(state["integers"].view(torch.int8)).clamp_(0, 15)
    return state | {"integers": integers.view(torch.uint8)}


def finish(name: str, state: State, like: Stored) -> Stored:
    values = state["values"].cpu().numpy()
    if not isinstance(like, QuantizedWeight):
        return values
    integers = state["integers"].flatten(1)[:, : like.shape[1]].cpu().numpy()
    packed = pack(np.ascontiguousarray(integers), like.bits)
    return replace(like, packed=packed, scales=to_fp16(name, values))


def _adam(values: Tensor) -> State:
    return {"momentum": torch.zeros_like(values), "variance": torch.zeros_like(values)}


def _descend(state: State, gradient: Tensor, step: Update) -> None:
    """Adam, with each step in proportion to the value that it changes."""
    momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM) / (1 - _MOMENTUM**step.number)
    variance = state["variance"].lerp_(gradient.square(), 1 - _MEMORY) / (1 - _MEMORY**step.number)
    direction = momentum.div_(variance.sqrt_().add_(1e-20))
    state["values"].addcmul_(
        direction, (state["values"] + state.get("offset", 0)).abs_(), value=-step.rate
    )


def _levels(state: State, rows: slice) -> Tensor:
    return state["integers"][rows].float().sub_(state["zero_points"][rows, :, None].float())


def _strips(matrix: Tensor) -> list[slice]:
    size = max(1, _VALUES_PER_STRIP // matrix[0].numel())
    return [slice(at, at + size) for at in range(0, len(matrix), size)]
