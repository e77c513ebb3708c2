"""Each component as a package of its own."""

from typing import Protocol, runtime_checkable

from coremill.builder.graph import Graph, WeightStore
from coremill.builder.layers.linear import to_rows
from coremill.builder.layers.network import Component, Windowed
from coremill.builder.layouts.bundle import POSITION_TABLES, BundleBuilder
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.errors import CoremillError
from coremill.formats.manifest import Plan, roles
from coremill.formats.manifest.recipes import window_plan


def add_windowed(bundle: BundleBuilder, component: Windowed) -> None:
    """Add a component's package, with a function and a plan for each of its windows."""
    name, sizes = component.name, component.recipe.windows
    store = WeightStore(component.dtype) if component.dtype else bundle.store

    def function(size: int) -> Ports:
        ports = Ports(Graph(f"window_{size}", store), size)
        with ports.graph.scope(name):
            outputs = component.build(lambda key, shape: ports.input(key, roles.Given(key), shape), size)
        for key, value in outputs.items():
            ports.output(key, roles.Result(key), value)
        return ports

    calls = bundle.add_package(f"{name}.mlpackage", *map(function, sizes), made_from=component.sources)
    for size, call in zip(sizes, calls, strict=True):
        bundle.plans[window_plan(name, size)] = Plan(size, (call,))


def component_function(bundle: BundleBuilder, component: Component, name: str = "main") -> Ports:
    """Build a component as one function."""
    ports = bundle.function(name, tokens=1)
    with ports.graph.scope(component.name):
        outputs = component(lambda key, shape: ports.input(key, roles.Given(key), shape))
    for key, value in outputs.items():
        ports.output(key, roles.Result(key), to_rows(value))
    return ports


def add_component(bundle: BundleBuilder, component: Component) -> None:
    """Add a component's package, plan, recipe and tables."""
    if isinstance(component, Windowed):
        return add_windowed(bundle, component)
    ports, name = component_function(bundle, component), component.name
    bundle.plans[name] = Plan(1, tuple(bundle.add_package(f"{name}.mlpackage", ports)))
    bundle.recipe = component.recipe
    for table in component.tables:
        bundle.add_table(table, POSITION_TABLES)


@runtime_checkable
class SelfPlacing(Protocol):
    """A component that chooses its own size or packages."""

    def add_to(self, bundle: BundleBuilder, options: ConvertOptions) -> None:
        """Add its packages, plans and recipe to `bundle`."""


def add_components(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add each of the network's components to the bundle."""
    for component in bundle.network.components:
        if isinstance(component, SelfPlacing):
            component.add_to(bundle, options)
        else:
            add_component(bundle, component)
    if options.patches is not None and not hasattr(bundle.recipe, "patches"):
        raise CoremillError(
            "`patches` is for a tower that reads whole images, and this model has none. Leave it out."
        )
