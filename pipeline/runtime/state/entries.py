"""A model's entry points on one device, where they share their weights and their threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.runtime.binding import Bind
from pipeline.runtime.devices import DeviceChoice, Executor, StateTensor
from pipeline.runtime.format.artifact import Artifact
from pipeline.runtime.format.manifest import StateInfo
from pipeline.runtime.state.host import HostTensor, StatesByCopy


class BoundEntries:
    def __init__(self, artifact: Artifact, choice: DeviceChoice, bind: Bind) -> None:
        self.points, self._weights = artifact.manifest.entries, artifact.weights
        self.states = {state.name: state for state in artifact.manifest.states}
        self.executors: list[Any] = []
        for position in range(len(self.points)):
            self.executors.append(bind(artifact.entry(position), choice, tuple(self.executors)))

    def new_tensor(self, state: StateInfo, shape: tuple[int, ...]) -> StateTensor:
        """It has the state's first value."""
        tensor = getattr(self.executors[0], "new_state", HostTensor)(shape, state.dtype)
        self.initialize(state, tensor)
        return tensor

    def initialize(self, state: StateInfo, cleared: StateTensor) -> None:
        if state.initial:
            cleared.write(np.broadcast_to(state.initial.array_in(self._weights), cleared.shape))

    def on_states(self, position: int, tensors: Sequence[Any]) -> Executor:
        """The entry point, with only the caller's inputs and outputs left."""
        executor = self.executors[position]
        if hasattr(executor, "on_states"):
            return executor.on_states(tensors)
        return StatesByCopy(executor, tensors, self.points[position].manifest.updates)
