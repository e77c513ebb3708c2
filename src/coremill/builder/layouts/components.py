"""Each component as a package of its own."""

from coremill.builder.graph import Graph, WeightStore
from coremill.builder.layers.linear import to_rows
from coremill.builder.layers.network import Component, Windowed
from coremill.builder.layouts.bundle import POSITION_TABLES, BundleBuilder
from coremill.builder.layouts.ports import Ports
from coremill.errors import CoremillError
from coremill.formats.manifest import Plan, roles
from coremill.formats.manifest.recipes import window_plan
from coremill.pipelines.vision.build.towers import GridEncoder


def add_windowed(bundle: BundleBuilder, component: Windowed) -> None:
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
    bundle.add_settings(**{name: component.recipe})


def add_component(bundle: BundleBuilder, component: Component) -> None:
    if isinstance(component, Windowed):
        return add_windowed(bundle, component)
    ports, name = bundle.function("main", tokens=1), component.name
    with ports.graph.scope(name):
        outputs = component(lambda key, shape: ports.input(key, roles.Given(key), shape))
    for key, value in outputs.items():
        ports.output(key, roles.Result(key), to_rows(value))
    bundle.plans[name] = Plan(1, tuple(bundle.add_package(f"{name}.mlpackage", ports)))
    if component.recipe:
        bundle.add_settings(**{name: component.recipe})
    for table in component.tables:
        bundle.add_table(table, POSITION_TABLES)


_MOST_PATCHES = 16384  # G6: the longest axis that every Neural Engine takes


def sized_components(bundle: BundleBuilder, patches: int | None) -> list[Component]:
    """By default, a picture leaves at least a quarter of the context for text."""
    components = bundle.network.components
    if patches is not None and not any(isinstance(encoder, GridEncoder) for encoder in components):
        raise CoremillError(
            "`patches` is for a tower that reads whole images, and this model has none. Leave it out."
        )

    def sized(encoder: GridEncoder) -> GridEncoder:
        recipe = encoder.recipe
        square = recipe.merge**2
        if patches is None:
            useful = min(recipe.patches, recipe.max_pixels // recipe.patch**2)
            return encoder.with_recipe(
                patches=square * max(1, min(useful // square, bundle.context * 3 // 4))
            )
        if patches % square or patches > _MOST_PATCHES:
            raise CoremillError(
                f"`patches` is {patches}. Give a multiple of {square}, up to {_MOST_PATCHES}."
            )
        if patches // square >= bundle.context:
            raise CoremillError(
                f"{patches} patches make {patches // square} tokens, which fill a context of {bundle.context}. "
                "Lower `patches`, or raise `context`."
            )
        return encoder.with_recipe(patches=patches)

    return [sized(encoder) if isinstance(encoder, GridEncoder) else encoder for encoder in components]
