"""A stand-in for coremltools' `MLModel` and `CompiledMLModel`."""

import enum
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, overload

from coremill.engines.base import Observer, State
from coremill.engines.ports import declared_inputs
from coremill.engines.select import select_engine
from coremill.errors import CoremillError, warn
from coremill.formats.coreml.reader import read_program, read_specification
from coremill.formats.mil import Function
from coremill.formats.tensors import Array
from coremill.utils.files import PathLike, user_path
from coremill.utils.snapshot import Snapshot, files_of


def _takes(function: Function, data: Mapping[str, Any]) -> bool:
    try:
        declared_inputs(function, data)
    except CoremillError:
        return False
    return True


class Model:
    """One function of an `.mlpackage` or an `.mlmodelc`, with the interface of coremltools' `MLModel`.

    Args:
        path: The model.
        function_name: The function to load. By default, the model's default one.
        engine: One of `ENGINE_NAMES`.
        compute_units: A name such as "cpu-and-ne", or a `coremltools.ComputeUnit`.

    Attributes:
        engine: The name of the engine that runs it.
        function_name: The name of the function that was loaded.
    """

    def __init__(
        self,
        path: PathLike,
        function_name: str | None = None,
        engine: str = "auto",
        compute_units: str | enum.Enum | None = None,
    ) -> None:
        if isinstance(function_name, enum.Enum):  # CompiledMLModel takes its compute units second
            function_name, compute_units = None, function_name
        if isinstance(compute_units, enum.Enum):
            compute_units = compute_units.name.lower().replace("_", "-")
        selected = select_engine(engine, compute_units)
        self._path = user_path(path)
        weights = (file for file in files_of(self._path) if file.suffix == ".bin")
        self._weights = Snapshot(weights, "changed after the model was opened. Open the model again.")
        self._executable = selected.load(self._path, function_name or None)
        self.engine = selected.name
        self.function_name = self._executable.function.name

    def make_state(self) -> State:
        """Return a zeroed state. It serves every function and package that declares the same states."""
        return self._executable.make_state()

    @overload
    def predict(
        self, data: Mapping[str, Any], state: State | None = None, *, observer: Observer | None = None
    ) -> dict[str, Array]: ...

    @overload
    def predict(
        self, data: list[Mapping[str, Any]], *, observer: Observer | None = None
    ) -> list[dict[str, Array]]: ...

    def predict(
        self,
        data: Mapping[str, Any] | list[Mapping[str, Any]],
        state: State | None = None,
        *,
        observer: Observer | None = None,
    ) -> dict[str, Array] | list[dict[str, Array]]:
        """Run the function.

        Args:
            data: The inputs by name, or a list of such dicts.
            state: A state from `make_state`, which the call updates. A list of inputs takes none.
            observer: Called as `observer(op, results)` after each op, on every engine but `coreml`.

        Returns:
            The outputs by name, with floats as float32, or a list of such dicts.

        Raises:
            CoremillError: An input or the state does not match what the function declares.
        """
        if isinstance(data, Mapping):
            return self._run(self._without_stray_mask(data), state, observer)
        if not isinstance(data, list) or not all(isinstance(item, Mapping) for item in data):
            raise CoremillError("predict takes a dict from input names to arrays, or a list of such dicts.")
        if state is not None:
            raise CoremillError("A batch cannot share a state. Call predict once for each item.")
        return [self._run(item, None, observer) for item in data]

    def _run(
        self, data: Mapping[str, Any], state: State | None, observer: Observer | None
    ) -> dict[str, Array]:
        self._weights.require_not_overwritten()
        try:
            return self._executable.run(data, state, observer)
        except CoremillError as error:
            if not _takes(self._executable.function, data) and (name := self._function_for(data)):
                raise CoremillError(
                    f'{error} Function {name!r} takes these inputs: open the model with function_name="{name}".'
                ) from None
            raise

    def _function_for(self, data: Mapping[str, Any]) -> str | None:
        with suppress(CoremillError):  # the model may be gone, and the hint is not worth another error
            functions = read_program(self._path).functions
            return next((name for name, function in functions.items() if _takes(function, data)), None)
        return None

    def _without_stray_mask(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        """Drop an undeclared `update_mask`. ANEMLL's own host sends one, and `CompiledMLModel` lets it pass."""
        declared = {port.name for port in self._executable.function.inputs}
        if data.keys() - declared != {"update_mask"} or "causal_mask" not in declared:
            return data
        warn(
            f"Function {self.function_name!r} declares no update_mask, so it is ignored. MLModel would refuse it."
        )
        return {name: value for name, value in data.items() if name in declared}

    def get_spec(self) -> Any:
        """Return Core ML's `Model` message. As in coremltools, a compiled model has none."""
        return read_specification(self._path)

    @property
    def user_defined_metadata(self) -> dict[str, str]:
        """The model's user-defined metadata."""
        return dict(self.get_spec().description.metadata.userDefined)

    @property
    def input_description(self) -> dict[str, str]:
        """The description of each input, by name."""
        return {feature.name: feature.shortDescription for feature in self._description().input}

    @property
    def output_description(self) -> dict[str, str]:
        """The description of each output, by name."""
        return {feature.name: feature.shortDescription for feature in self._description().output}

    def _description(self) -> Any:
        description = self.get_spec().description
        return next((item for item in description.functions if item.name == self.function_name), description)
