"""Check a bundle or a model against every lint rule."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from coremill.checks.linting.findings import Finding, LintReport, Place
from coremill.checks.linting.rule import LEVELS, Rule
from coremill.checks.linting.rules import NEED_A_RUN, RULES
from coremill.errors import CoremillError
from coremill.formats.manifest.integrity import check_files
from coremill.formats.mil import Program
from coremill.formats.mil.views import PackageView, layers_in
from coremill.formats.opening import OpenedModel, open_model
from coremill.formats.swift_support import swift_note
from coremill.formats.tokenizer import load_tokenizer
from coremill.utils.files import PathLike


def _places(rule: Rule, path: str, package: PackageView) -> Iterator[Place]:
    for view, subject, phrase in rule.check(package):
        name = (subject or view.function).name
        yield Place(path, view.function.name, name, f"{name} {phrase}." if subject else f"{phrase}.")


def lint_programs(programs: Mapping[str, Program], ignore: Collection[str] = ()) -> list[Finding]:
    """Return the findings for programs by path, gravest first. No weight is read, so they may be unsaved."""
    rules = sorted((r for r in RULES.values() if r.id not in ignore), key=lambda r: LEVELS.index(r.level))
    places: dict[Rule, dict[Place, None]] = {rule: {} for rule in rules}
    for path, program in programs.items():
        package = PackageView(program)
        for rule in rules:
            places[rule].update(dict.fromkeys(_places(rule, path, package)))
    return [
        Finding(rule.id, rule.level, rule.title, rule.effect, rule.cure, rule.evidence_text, tuple(found))
        for rule, found in places.items()
        if found
    ]


def _is_ours(model: OpenedModel) -> bool:
    if model.manifest and model.manifest.created_by.startswith("coremill"):
        return True
    return any(layers_in(each) for program in model.programs.values() for each in program.functions.values())


def _for_another_tool(finding: Finding) -> Finding:
    """Reword a cure that names options of `convert`, which cannot mend a package that another tool made."""
    if not re.search(r"\b[Cc]onvert\b[^.]*`", finding.cure):
        return finding
    compresses = re.search(r"`(lut|group)\b", finding.cure)
    hint = "; `coremltools.optimize.coreml` can compress a finished one" if compresses else ""
    return replace(
        finding,
        cure=f"Change this in the tool that made the package{hint}. "
        f"Or make it anew with coremill, from its checkpoint: {finding.cure[0].lower()}{finding.cure[1:]}",
    )


def _tokenizer_notes(model: OpenedModel) -> list[str]:
    """Return a sentence on what Swift lacks, for the bundle's tokenizer and for those of its routes."""
    if model.manifest is None:
        return []
    routes = (open_model(model.folder / route) for route in model.manifest.routes)
    notes = [note for route in routes for note in _tokenizer_notes(route)]
    if model.manifest.text.tokenizer:
        try:
            note = swift_note(load_tokenizer(model.folder / model.manifest.text.tokenizer))
        except CoremillError as error:
            note = f"The tokenizer was not checked. {error}"
        notes += [note] if note else []
    return list(dict.fromkeys(notes))


def lint(path: PathLike, *, ignore: Collection[str] = (), strict: bool = False) -> LintReport:
    """Check a model's graph for known problems with Core ML and the Neural Engine, without running it.

    Args:
        path: A bundle, an `.mlpackage` or an `.mlmodelc`.
        ignore: The ids of rules to skip.
        strict: Whether a warning fails the check too.

    Raises:
        CoremillError: The model cannot be read, or `ignore` names an unknown rule.
    """
    ignored = {id.strip().upper() for id in (ignore.split(",") if isinstance(ignore, str) else ignore)}
    if unknown := sorted(ignored - RULES.keys() - NEED_A_RUN.keys()):
        raise CoremillError(f"There is no rule {unknown[0]!r}. Choose from: {', '.join(RULES)}.")
    model = open_model(path)
    damaged, notes = check_files(model.folder, model.manifest) if model.manifest else ([], [])
    for route in model.manifest.routes if model.manifest else ():
        inner = open_model(model.folder / route).programs
        model.programs.update({f"{route}/{name}": program for name, program in inner.items()})
    findings = lint_programs(model.programs, ignored)
    if absent := model.absent_files:
        notes.append(
            f"Only a Git LFS pointer stands for {', '.join(absent)}. The graph was checked; the values and "
            "hashes of the weights were not. Run `git lfs pull` for those."
        )
    notes += _tokenizer_notes(model)
    if not _is_ours(model):
        findings = list(map(_for_another_tool, findings))
    return LintReport(findings, strict, damaged, notes)
