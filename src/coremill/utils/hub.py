"""Find a model: a folder on this machine, or a snapshot from the Hugging Face hub."""

import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from coremill.errors import CoremillError, OptionError, warn
from coremill.utils.files import PathLike, user_path
from coremill.utils.progress import announce

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_RETRIES = 3  # of a request that the hub asks to wait with
_LONGEST_WAIT = 300  # seconds: the hub counts requests in windows of that length

Answer = TypeVar("Answer")


def is_hub_id(name: object) -> bool:
    """Return whether `name` has the form `owner/name`."""
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name))


def checked_subfolder(subfolder: str | None) -> str:
    """Check a subfolder of a repository, and return it as a prefix for paths: empty, or ending in `/`."""
    if subfolder is None:
        return ""
    if not isinstance(subfolder, str) or not re.fullmatch(r"(\w[\w .-]*/)*\w[\w .-]*/?", subfolder):
        raise OptionError(f"`subfolder` is {subfolder!r}. Give a path within it, such as 4bit.", "subfolder")
    return subfolder.rstrip("/") + "/"


@dataclass(frozen=True)
class Location:
    """A model's local folder, and the hub repository that it mirrors, if any."""

    folder: Path
    hub_id: str | None = None
    revision: str | None = None  # the commit, once it is known
    prefix: str = ""  # of the paths in `folder`, if that is a subfolder of the repository
    is_versioned: bool = False  # whether it was named as owner/name@version

    @property
    def name(self) -> str:
        """The hub id or the path, always as valid Unicode, since manifests and packages hold it."""
        if self.hub_id:
            return f"{self.hub_id}:{self.prefix.rstrip('/')}" if self.prefix else self.hub_id
        return os.fsencode(self.folder).decode(errors="backslashreplace")

    @property
    def address(self) -> str:
        """The name, with the commit if a version was asked for, in the form that `locate` takes."""
        hub_id, colon, subfolder = self.name.partition(":")
        return f"{hub_id}@{self.revision}{colon}{subfolder}" if self.is_versioned else self.name

    def subfolder(self, name: str) -> PathLike:
        """Return a subfolder's address, in the form that `locate` takes."""
        return f"{self.hub_id}:{self.prefix}{name}" if self.hub_id else self.folder / name

    def fetch(self, patterns: Sequence[str]) -> None:
        """Bring the files that match into `folder`, if it mirrors the hub. `*` also matches `/`."""
        if self.hub_id:
            _download(self.hub_id, self.revision, [self.prefix + pattern for pattern in patterns])

    @cached_property
    def files_on_hub(self) -> list[str]:
        """The paths in `folder` that `fetch` can bring. A local folder has none."""
        if self.hub_id is None:
            return []
        import huggingface_hub

        listed = ask_hub(huggingface_hub.list_repo_files, self.hub_id, self.revision)
        return [path.removeprefix(self.prefix) for path in listed if path.startswith(self.prefix)]


def locate(
    model: PathLike, revision: str | None, patterns: Sequence[str], skipped: Sequence[str] = ()
) -> Location:
    """Find a local folder, or download a hub model's files that match `patterns` and not `skipped`.

    `owner/name:subfolder` is a part of a repository, and `owner/name@version` a branch, tag or commit.
    """
    path, name = user_path(model), os.fspath(model)
    if path.is_dir():
        if revision is not None:
            raise CoremillError(f"`revision` is for hub ids, and {path} is a folder. Leave it out.")
        return Location(path.resolve())
    if path.exists():
        raise CoremillError(f"{path} is a file. Give the folder that holds the model, or a hub id.")
    repository, has_subfolder, subfolder = name.partition(":")
    hub_id, has_version, version = repository.partition("@")
    if not (isinstance(model, str) and is_hub_id(hub_id)) or (has_version and not version):
        raise CoremillError(f"There is no folder {path}, and it is not a hub id such as owner/name.")
    if version and revision not in (None, version):
        raise OptionError(f"{name} names its version already. Leave out `revision`.", "revision")
    prefix = checked_subfolder(subfolder if has_subfolder else None)
    wanted, unwanted = ([prefix + pattern for pattern in each] for each in (patterns, skipped))
    folder = _download(hub_id, version or revision, wanted, unwanted, partly_is_enough=True)
    if prefix and not (folder / prefix).is_dir():
        raise CoremillError(f"{hub_id} has no model in a folder {subfolder}. Check the spelling.")
    return Location(folder / prefix, hub_id, folder.name, prefix, bool(version))


def _download(
    hub_id: str,
    revision: str | None,
    patterns: Sequence[str],
    skipped: Sequence[str] = (),
    partly_is_enough: bool = False,
) -> Path:
    import huggingface_hub

    wanted = {"allow_patterns": list(patterns), "ignore_patterns": list(skipped)}
    try:
        return Path(ask_hub(huggingface_hub.snapshot_download, hub_id, revision, **wanted))
    except CoremillError as error:
        # Offline, a cache that another library filled lacks the files that only we ask for.
        if partly_is_enough and (cached := getattr(error.__cause__, "snapshot_path", None)):
            warn(f"Going on with the cached files of {hub_id}. {error.__cause__}")
            return Path(cached)
        raise


def upload(
    hub_id: str,
    files: Mapping[str, Path | bytes],
    private: bool,
    index: str,
    listed_in: Callable[[Path], Collection[str]],
) -> tuple[str, list[str]]:
    """Add `files` to a repository in one commit, making it if it is new.

    If it has the file `index` already, `listed_in` reads from that the paths of the earlier upload. Those that are
    not among `files` are deleted. Returns the commit's address, and the deleted paths.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    try:
        api = HfApi()
        api.create_repo(hub_id, private=private or None, exist_ok=True)
        repository = api.model_info(hub_id)
        if private and not repository.private:
            raise CoremillError(
                f"{hub_id} exists and is public, so nothing was uploaded. Leave out `private`."
            )
        present = {each.rfilename for each in repository.siblings or ()}
        deleted = []
        if index in present:
            earlier = listed_in(Path(api.hf_hub_download(hub_id, index, revision=repository.sha)))
            deleted = sorted(present.intersection(earlier) - files.keys())
        changes: list[Any] = [CommitOperationAdd(name, content) for name, content in files.items()]
        changes += [CommitOperationDelete(name, is_folder=False) for name in deleted]
        commit = api.create_commit(hub_id, changes, commit_message="Upload a coremill bundle")
        return str(commit.commit_url), deleted
    except CoremillError:
        raise
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        is_refusal = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        cure = (
            "Give `hf auth login` or HF_TOKEN a token that may write there." if is_refusal else "Try again."
        )
        raise CoremillError(
            f"The upload to {hub_id} failed: {' '.join(str(error).split())} {cure}"
        ) from error


def ask_hub(call: Callable[..., Answer], hub_id: str, revision: str | None, **options: Any) -> Answer:
    """Call a function of the hub's client, again if the hub asks to wait. An error says what to do."""
    attempt = 0
    while True:
        try:
            return call(hub_id, revision=revision, **options)
        except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
            seconds = _seconds_to_wait(_answer_in(error), attempt)
            if seconds is None or seconds > _LONGEST_WAIT or attempt == _RETRIES:
                raise CoremillError(_explain(error, hub_id, revision)) from error
        announce(f"The hub has had too many requests. Waiting {seconds} s.")
        time.sleep(seconds)
        attempt += 1


def _answer_in(error: Exception) -> Any:
    """Return the hub's answer, or None. The client reports a refusal as a missing file, with that as its cause."""
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _seconds_to_wait(answer: Any, attempt: int) -> int | None:
    """Return how long a 429 asks to wait, by either of the hub's headers, or None for any other answer."""
    if answer is None or answer.status_code != 429:
        return None
    stated = re.fullmatch(r"(\d{1,9})", answer.headers.get("Retry-After", ""))
    stated = stated or re.search(r"\bt=(\d{1,9})", answer.headers.get("RateLimit", ""))
    return int(stated[1]) if stated else 1 << attempt


def _explain(error: Exception, hub_id: str, revision: str | None) -> str:
    from huggingface_hub import errors

    answer = _answer_in(error)
    match error:
        case errors.GatedRepoError():
            return (
                f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{hub_id} has no revision {revision!r}. Give one of its branches, tags or commits."
        case errors.RepositoryNotFoundError():
            return (
                f"{hub_id} is neither a folder nor a model on the hub. Check the spelling; "
                "for a private model, run `hf auth login` or set HF_TOKEN."
            )
        case _ if answer is not None and answer.status_code >= 400:
            reason = answer.headers.get("X-Error-Message") or answer.reason_phrase
            cure = (
                f"If it is gated, accept its terms at https://huggingface.co/{hub_id}, and give `hf auth login` "
                "or HF_TOKEN a token that may read gated models."
                if answer.status_code in (401, 403)
                else "Try again later, or give a folder."
            )
            return f"The hub answered {answer.status_code} for {hub_id}: {reason.rstrip('.')}. {cure}"
        case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
            return (
                f"{hub_id} is not a folder, the hub cannot be reached, and the cache lacks the model's files. "
                "Go online and unset HF_HUB_OFFLINE, or give a folder."
            )
    cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    return f"The download of {hub_id} failed: {cause}. Run the command again to get the missing files."
