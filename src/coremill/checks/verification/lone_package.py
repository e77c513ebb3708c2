"""A decoder's package with no bundle around it. Its source lends the tables and the tokenizer."""

import math
import tempfile
from pathlib import Path

import numpy as np

from coremill.checks.verification.family import LoneContract, all_families, family_of_source
from coremill.checks.verification.reference.model import Reference
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.contracts import DeclaredFunction, index_inputs, inputs_embeds, update_mask
from coremill.formats.coreml.reader import read_program
from coremill.formats.manifest import Call, Manifest, PackageEntry, Plan, Source, TableEntry
from coremill.formats.manifest.schema import EMBEDDINGS, FORMAT_VERSION
from coremill.formats.mil import DataType
from coremill.formats.tensors import Array, LazyTensor
from coremill.formats.tensors.safetensors_file import stored_as, write_safetensors
from coremill.formats.tokenizer import describe_text
from coremill.registry import BASE_PIPELINE


def _embeddings(reference: Reference) -> dict[str, tuple[str, Array]]:
    return {EMBEDDINGS: ("inputs_embeds", reference.model.get_input_embeddings().weight.detach().numpy())}


def _contract(declared: DeclaredFunction) -> LoneContract:
    """Recognise a package's contract by the names of its ports."""
    if contract := next(filter(None, (family.lone_contract(declared) for family in all_families())), None):
        return contract
    if not declared.has_input("inputs_embeds"):
        raise UnsupportedError(
            f"{declared.path} takes {', '.join(port.name for port in declared.function.inputs)}, so it is no whole "
            "decoder in a layout that coremill knows. Verify the bundle that it is part of."
        )
    width, context = (declared.shape(name)[-1] for name in ("inputs_embeds", "causal_mask"))
    inputs = declared.inputs([inputs_embeds(width), *index_inputs(1, context)], [update_mask(1, context)])
    return LoneContract("embeds", inputs, _embeddings)


class LonePackage:
    """A decoder's package with no bundle, for which `verify` makes up a manifest."""

    def __init__(self, path: Path) -> None:
        program = read_program(path)
        self._path = path.resolve()
        self._declared = DeclaredFunction(path, program.functions[program.default_function])
        self._contract = _contract(self._declared)
        self._entry = self._declared.entry(self._contract.inputs, self._declared.logits())

    def _save_tables(self, reference: Reference) -> dict[str, TableEntry]:
        file = Path(tempfile.mkdtemp(dir=reference.folder), "tables.safetensors")
        entries = {}
        stored = {}
        for name, (port, rows) in self._contract.tables(reference).items():
            if rows.shape[1] != (width := math.prod(self._declared.shape(port))):
                raise CoremillError(
                    f"{self._path} takes {port} {width} wide, and {reference.location.name} makes them "
                    f"{rows.shape[1]} wide, so it is not this package's source. Name the right one with `against`."
                )
            relative = str(file.relative_to(reference.folder))
            entries[name] = TableEntry(file=relative, key=name, shape=(len(rows), width))
            stored[name] = stored_as(LazyTensor.of(name, rows), np.dtype(np.float16))
        write_safetensors(file, stored)
        return entries

    def manifest(self, reference: Reference) -> Manifest:
        """Return a manifest for a bundle in `reference.folder`, a scratch folder, and save its tables there."""
        function = self._declared.function
        vocabulary = sum(port.shape[-1] for port in self._entry.outputs)
        recipe = family_of_source(reference.location.folder).lone_recipe(reference) or self._contract.recipe
        softmaxes = (op.outputs[0].type.dtype for op in function.operations if op.type == "softmax")
        return Manifest(
            format_version=FORMAT_VERSION,
            pipeline=BASE_PIPELINE,
            created_by="",
            layout=self._contract.layout,
            source=Source(reference.location.name, reference.model.config.model_type),
            precision="fp32" if DataType.FP32 in softmaxes else "fp16",
            context=self._declared.shape("causal_mask")[-1],
            vocabulary=vocabulary,
            text=describe_text(reference.folder, vocabulary),
            plans={"decode": Plan(1, (Call(str(self._path), function.name),))},
            tables=self._save_tables(reference),
            packages=(PackageEntry(str(self._path), (self._entry,)),),
        ).with_recipe(recipe)
