"""The `embedding` layout: a text's vector in one pass, with functions of a few lengths that share weights."""

from tokenizers import Tokenizer, normalizers

from coremill.builder.graph import Tensor
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.caches import NoCache
from coremill.builder.layouts.chunks import (
    ScaledHiddenLink,
    build_pass,
    choose_chunks,
    core_package,
    wanted_after,
)
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.errors import CoremillError, OptionError, warn
from coremill.formats.manifest import Plan, roles
from coremill.formats.tokenizer import NO_TOKENIZER_CURE, TOKENIZER_NAME, has_tokenizer, load_tokenizer
from coremill.pipelines.embed.build.heads import EmbeddingHead, PooledHead
from coremill.pipelines.embed.recipe import POOL_WEIGHTS, VECTOR, EmbedRecipe, Pooling

_SHORTEST = 16
_MOST_LENGTHS = 6  # Q10: each function that a device loads may hold its own copy of the weights


def _lengths(context: int) -> list[int]:
    """Return the sequence lengths to build, each about twice the one before."""
    doubled = (_SHORTEST << step for step in range(context.bit_length()))
    return [*(length for length in doubled if length * 5 <= context * 4), context][-_MOST_LENGTHS:]


def _pooling(bundle: BundleBuilder, head: PooledHead, named: Pooling | None) -> Pooling:
    if head.pooling and named not in (None, head.pooling):
        raise OptionError(
            f"`pooling` is {named!r}, but {bundle.source.model} was made for {head.pooling!r}. Leave it out.",
            "pooling",
        )
    if pooling := head.pooling or named:
        return pooling
    raise OptionError(
        f"{bundle.source.model} has no modules.json to say how its tokens' vectors become one. Name that with "
        "`pooling`: mean, first or last.",
        "pooling",
    )


def prepare_tokenizer(
    bundle: BundleBuilder, lowercase: bool
) -> tuple[Tokenizer, tuple[int, ...], tuple[int, ...]]:
    """Return the tokenizer and the ids that it puts before and after a text, and add any lowercasing to it."""
    folder = bundle.folder
    assert folder
    if not has_tokenizer(folder):
        raise CoremillError(f"{bundle.source.model} has no {TOKENIZER_NAME}. {NO_TOKENIZER_CURE}")
    tokenizer = load_tokenizer(folder / TOKENIZER_NAME)
    own = tokenizer.normalizer
    steps = list(own) if isinstance(own, normalizers.Sequence) else [own] * (own is not None)  # type: ignore[call-overload]
    if lowercase and not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        bundle.files[TOKENIZER_NAME] = tokenizer.to_str().encode()
    probe = tokenizer.encode("a")
    places = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not places:
        raise CoremillError(
            f"The tokenizer of {bundle.source.model} makes no token of 'a'. Download it again."
        )
    return tokenizer, tuple(probe.ids[: places[0]]), tuple(probe.ids[places[-1] + 1 :])


def check_context(bundle: BundleBuilder, head: PooledHead, added: int) -> None:
    """Refuse a context that the model cannot take, or that the `added` tokens fill. Warn of a short one."""
    context, most = bundle.context, bundle.decoder.positions
    if context <= added or (most and context > most):
        span = f"{added + 1} to {most}" if most else f"at least {added + 1}"
        raise OptionError(f"`context` is {context}, and this model takes {span} tokens.", "context")
    if head.limit and context < head.limit:
        warn(
            f"The model reads {head.limit} tokens of a text, and this bundle will read {context} at once. Longer "
            "texts are read in windows, and get other results than the source gives. `context` sets the limit."
        )


def add_passes(
    bundle: BundleBuilder,
    options: ConvertOptions,
    head: PooledHead,
    name: str,
    context: type[PortContext] = PortContext,
) -> tuple[tuple[str, ...], int]:
    """Add the model's packages and a plan for each length. Return the plans' names, and the result's width."""

    def build_chunk(layers: range, tokens: int) -> Ports:
        ports = bundle.function(f"{name}_{tokens}", tokens)

        def pool(x: Tensor) -> Tensor:
            return head(x, ports.input(POOL_WEIGHTS, roles.Given(POOL_WEIGHTS), (1, 1, 1, tokens)))

        ctx = context(bundle, ports, NoCache(), wanted_after(bundle, layers))
        return build_pass(ctx, layers, ScaledHiddenLink(), VECTOR, pool)

    lengths = _lengths(bundle.context)
    runs = choose_chunks(bundle, options.chunks)
    calls = []
    for number, layers in enumerate(runs, 1):
        functions = [build_chunk(layers, tokens) for tokens in lengths]
        calls.append(bundle.add_package(core_package(number, len(runs)), *functions))
    for tokens, own in zip(lengths, zip(*calls, strict=True), strict=True):
        bundle.plans[own[0].function] = Plan(tokens, own)
    return tuple(call.function for call in calls[0]), functions[0].outputs[roles.Result(VECTOR)].shape[-1]


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the encoder's packages, a plan for each length, and the recipe."""
    head = bundle.network.find(EmbeddingHead) or EmbeddingHead()
    pooling = _pooling(bundle, head, options.pooling)
    _, leading, trailing = prepare_tokenizer(bundle, head.lowercase)
    check_context(bundle, head, len(leading + trailing))
    plans, width = add_passes(bundle, options, head, "embed")
    bundle.recipe = EmbedRecipe(
        plans=plans,
        width=width,
        leading_ids=leading,
        trailing_ids=trailing,
        pooling=pooling,
        pools_prompt=head.pools_prompt,
        normalize=head.normalize,
        prompts=dict(head.prompts),
        default_prompt=head.default_prompt,
    )


LAYOUT = Layout(lay_out, takes=("chunks", "pooling"), is_foreign=False)
