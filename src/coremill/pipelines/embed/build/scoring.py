"""The `scoring` layout: a classifier's or a reranker's logits in one pass, and how a query and a document join."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from coremill.builder.graph import Tensor
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.options import ConvertOptions
from coremill.errors import CoremillError, OptionError, UnsupportedError
from coremill.formats.manifest import roles
from coremill.formats.tokenizer import chat_template, named_tokens
from coremill.pipelines.embed.build.heads import ScoringHead
from coremill.pipelines.embed.build.layout import add_passes, check_context, prepare_tokenizer
from coremill.pipelines.embed.recipe import TOKEN_TYPES, PairFrame, ScoreRecipe
from coremill.runtime.chat_template import render_chat
from coremill.utils.files import read_json_object

# The prompt of Qwen3-Reranker's model card, for its releases whose chat template is that of Qwen3.
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {prompt}\n'
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_UNUSUAL_TEMPLATE = (
    "This reranker's chat template does not keep its instruction, query and document in one message, with the "
    "document last, which coremill needs."
)


class _TypedContext(PortContext):
    """A context whose embeddings get their token types. The model's first layer adds type 0 to all."""

    def embeddings(self) -> Tensor:
        x, head = super().embeddings(), self.bundle.network.find(ScoringHead)
        assert head and head.second_type
        types = self.ports.input(TOKEN_TYPES, roles.Given(TOKEN_TYPES), (1, 1, 1, self.ports.tokens))
        return x + types * x.graph.weight(head.second_type, 1, x.shape[1], 1, 1)


def _gives_types(folder: Path) -> bool:
    """Return whether transformers' tokenizer hands the model token types. Its generic classes must be told to."""
    file = folder / "tokenizer_config.json"
    config = read_json_object(file) if file.exists() else {}
    if "model_input_names" in config:
        return "token_type_ids" in str(config["model_input_names"])
    return not str(config.get("tokenizer_class")).startswith(("PreTrainedTokenizer", "TokenizersBackend"))


def _tokenizers_frame(tokenizer: Tokenizer, has_types: bool) -> PairFrame:
    """Return the frame that the tokenizer itself puts around a pair."""
    probe = tokenizer.encode("a", "a")
    first, second = ([at for at, own in enumerate(probe.sequence_ids) if own == index] for index in (0, 1))
    middle = range(first[-1] + 1, second[0])
    is_typed = has_types and probe.type_ids[second[0]]
    return PairFrame(
        leading_ids=tuple(probe.ids[: first[0]]),
        template="{query}",
        prompted_template="{prompt}{query}",
        middle_ids=tuple(probe.ids[at] for at in middle),
        trailing_ids=tuple(probe.ids[second[-1] + 1 :]),
        second_type=sum(not probe.type_ids[at] for at in middle) if is_typed else None,
    )


def _rendered(template: str, variables: Mapping[str, object], *places: str) -> str | None:
    """Return a chat template's text for messages that hold their places, or None if it does not show them."""
    for as_parts in (False, True):
        contents = [
            [{"type": "text", "text": f"{{{name}}}"}] if as_parts else f"{{{name}}}" for name in places
        ]
        names = ["system" if name == "prompt" else name for name in places]
        messages = [{"role": role, "content": content} for role, content in zip(names, contents, strict=True)]
        with suppress(CoremillError):
            text = render_chat(template, messages, {"add_generation_prompt": False, **variables})
            if "{query}" in text and "{document}" in text:
                return text
    return None


def _prompts_frame(tokenizer: Tokenizer, plain: str, prompted: str) -> PairFrame:
    """Return the frame of a prompt. Its text is cut at added tokens, where tokenizing in parts changes nothing."""
    added = sorted((token.content for token in tokenizer.get_added_tokens_decoder().values()), key=len)
    token = "|".join(map(re.escape, reversed(added))) or "(?!)"
    opening, _, ending = prompted.partition("{document}")
    if "{query}" not in opening or re.search("{(prompt|query|document)}", ending):
        raise UnsupportedError(_UNUSUAL_TEMPLATE)
    first_place = min(opening.index(place) for place in ("{prompt}", "{query}") if place in opening)
    start = max((found.end() for found in re.finditer(token, opening[:first_place])), default=0)
    plain_opening, _, plain_ending = plain.partition("{document}")
    is_cut_alike = plain_opening[:start] == opening[:start] and plain_ending == ending
    if not is_cut_alike or re.search(token, opening[start:] + plain_opening[start:]):
        raise UnsupportedError(_UNUSUAL_TEMPLATE)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    return PairFrame(
        leading_ids=tuple(encode(opening[:start]).ids),
        template=plain_opening[start:],
        prompted_template=opening[start:],
        middle_ids=None,
        trailing_ids=tuple(encode(ending).ids),
    )


def _pair_frame(bundle: BundleBuilder, head: ScoringHead, tokenizer: Tokenizer, folder: Path) -> PairFrame:
    variables = {**named_tokens(folder), **head.template_variables}
    render = partial(_rendered, chat_template(folder) or "", variables)
    if plain := render("query", "document"):
        return _prompts_frame(tokenizer, plain, render("prompt", "query", "document") or plain)
    if head.labels:
        return _tokenizers_frame(tokenizer, head.second_type is not None and _gives_types(folder))
    if not bundle.source.architecture.startswith("qwen3"):
        raise UnsupportedError(
            f"{bundle.source.model} has no chat template for the roles query and document, so there is no telling "
            "how to ask it."
        )
    return _prompts_frame(tokenizer, _QWEN_PROMPT.replace("{prompt}", _QWEN_INSTRUCTION), _QWEN_PROMPT)


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the model's packages, a plan for each length, and the recipe."""
    head = bundle.network.find(ScoringHead)
    if head is None:
        raise OptionError(f"{bundle.source.model} gives no scores. Leave out `layout`.", "layout")
    assert bundle.folder and head.pooling
    if options.pooling not in (None, head.pooling):
        raise OptionError(
            f"{bundle.source.model} was made for {head.pooling!r}. Leave out `pooling`.", "pooling"
        )
    tokenizer, leading, trailing = prepare_tokenizer(bundle, head.lowercase)
    pair = _pair_frame(bundle, head, tokenizer, bundle.folder) if len(head.labels) < 2 else None
    around_pair = len((*pair.leading_ids, *(pair.middle_ids or ()), *pair.trailing_ids)) + 1 if pair else 0
    check_context(bundle, head, max(len(leading + trailing), around_pair))
    is_typed = pair and pair.second_type is not None
    plans, width = add_passes(bundle, options, head, "score", _TypedContext if is_typed else PortContext)
    bundle.recipe = ScoreRecipe(
        plans=plans,
        width=width,
        leading_ids=leading,
        trailing_ids=trailing,
        pooling=head.pooling,
        prompts=dict(head.prompts),
        default_prompt=head.default_prompt,
        labels=head.labels,
        label_activation=head.label_activation,
        pair=pair,
        score_activation=head.score_activation,
    )


LAYOUT = Layout(lay_out, takes=("chunks", "pooling"), is_foreign=False)
