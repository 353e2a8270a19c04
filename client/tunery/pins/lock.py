"""What a lock holds."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tunery_backends.shipping.manifest import plain_name
from tunery_core.coverage import why_a_plan
from tunery_core.script.keys import workload_key
from tunery_core.script.screen import screen
from tunery_core.versions import tvm_version
from tunery_core.wire import Input, Result


def _plain(name: str) -> str:
    if name != plain_name(name):
        raise ValueError(f"files are named after it, so it must be such as {plain_name(name)}")
    return name


def _buildable(result: Result) -> Result:
    if result.verified_on is None:
        raise ValueError(f"result {result.id} is a plan: it compiles, but {why_a_plan(result)}")
    if result.tvm_version != tvm_version():
        raise ValueError(
            f"result {result.id} was verified with TVM {result.tvm_version}, and this is {tvm_version()}; "
            "install that one, or tune and pin again"
        )
    if result.definition is None or workload_key(result.definition) != result.workload:
        raise ValueError(f"result {result.id} lacks the definition that its workload's key stands for")
    screen(f"workload {result.workload}", result.definition, {})
    for script in (result.script, *(result.packing or {}).values()):
        screen(f"result {result.id}", script, result.target)
    return result


class Library(Input):
    name: Annotated[str, AfterValidator(_plain)]
    results: list[Annotated[Result, AfterValidator(_buildable)]] = Field(min_length=1)


class Function(Library):
    """`results` are for its several sizes."""

    parameters: list[str]


class Model(Library):
    """An ONNX model, whose weights stay in its files. Paths begin at the lock's folder."""

    file: str
    # As `--shape` and `--inputs` gave them.
    shape: list[str]
    inputs: str | None = None
    # Of each file that the library is made from, by its path.
    sha256: dict[str, str]

    @model_validator(mode="after")
    def _all_are_hashed(self) -> Self:
        if unhashed := {self.file, self.inputs or self.file} - self.sha256.keys():
            raise ValueError(f"{min(unhashed)} has no sha256")
        return self


class Lock(Input):
    functions: list[Function] = Field(default_factory=list)
    models: list[Model] = Field(default_factory=list)

    @property
    def libraries(self) -> list[Library]:
        return [*self.functions, *self.models]

    @property
    def results(self) -> list[Result]:
        return [result for library in self.libraries for result in library.results]

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        for name, count in Counter(library.name.lower() for library in self.libraries).items():
            if count > 1:
                raise ValueError(f"{name} is in it {count} times")
        if not self.libraries:
            raise ValueError("there is no result to pin")
        return self


def slot_of(result: Result) -> tuple[str, str, tuple[int, ...], bool]:
    """The lookup that it answers."""
    return result.device, result.workload, tuple(result.shape.values()), bool(result.packing)


def in_order(results: Iterable[Result]) -> list[Result]:
    """Of several for one slot, the last is kept."""
    by_slot = {slot_of(result): result for result in results}
    return [by_slot[slot] for slot in sorted(by_slot)]
