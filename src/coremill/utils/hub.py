"""Find a model: a folder on this machine, or a snapshot from the Hugging Face hub."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from coremill.errors import CoremillError, OptionError, warn
from coremill.utils.files import PathLike, user_path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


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

    @property
    def name(self) -> str:
        """The hub id or the path, always as valid Unicode, since manifests and packages hold it."""
        if self.hub_id:
            return f"{self.hub_id}:{self.prefix.rstrip('/')}" if self.prefix else self.hub_id
        return os.fsencode(self.folder).decode(errors="backslashreplace")

    def subfolder(self, name: str) -> PathLike:
        """Return a subfolder's address, in the form that `locate` takes."""
        return f"{self.hub_id}:{self.prefix}{name}" if self.hub_id else self.folder / name

    def fetch(self, patterns: Sequence[str]) -> None:
        """Bring the files that match into `folder`, if it mirrors the hub. `*` also matches `/`."""
        if self.hub_id:
            _download(self.hub_id, self.revision, [self.prefix + pattern for pattern in patterns])


def locate(
    model: PathLike, revision: str | None, patterns: Sequence[str], skipped: Sequence[str] = ()
) -> Location:
    """Find a local folder, or download a hub model's files that match `patterns` and not `skipped`.

    `owner/name:subfolder` is a part of a repository.
    """
    path, name = user_path(model), os.fspath(model)
    if path.is_dir():
        if revision is not None:
            raise CoremillError(f"`revision` is for hub ids, and {path} is a folder. Leave it out.")
        return Location(path.resolve())
    if path.exists():
        raise CoremillError(f"{path} is a file. Give the folder that holds the model, or a hub id.")
    hub_id, has_subfolder, subfolder = name.partition(":")
    if not (isinstance(model, str) and is_hub_id(hub_id)):
        raise CoremillError(f"There is no folder {path}, and it is not a hub id such as owner/name.")
    prefix = checked_subfolder(subfolder if has_subfolder else None)
    wanted, unwanted = ([prefix + pattern for pattern in each] for each in (patterns, skipped))
    folder = _download(hub_id, revision, wanted, unwanted, partly_is_enough=True)
    if prefix and not (folder / prefix).is_dir():
        raise CoremillError(f"{hub_id} has no model in a folder {subfolder}. Check the spelling.")
    return Location(folder / prefix, hub_id, folder.name, prefix)


def _download(
    hub_id: str,
    revision: str | None,
    patterns: Sequence[str],
    skipped: Sequence[str] = (),
    partly_is_enough: bool = False,
) -> Path:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            hub_id, revision=revision, allow_patterns=list(patterns), ignore_patterns=list(skipped)
        )
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        # Offline, a cache that another library filled lacks the files that only we ask for.
        if partly_is_enough and (cached := getattr(error, "snapshot_path", None)):
            warn(f"Going on with the cached files of {hub_id}. {error}")
            return Path(cached)
        raise CoremillError(_explain(error, hub_id, revision)) from error
    return Path(folder)


def upload(hub_id: str, files: Mapping[str, Path | bytes], private: bool) -> str:
    """Add `files` to a repository in one commit, making it if it is new. Return the commit's address."""
    from huggingface_hub import CommitOperationAdd, HfApi

    try:
        api = HfApi()
        api.create_repo(hub_id, private=private or None, exist_ok=True)
        if private and not api.repo_info(hub_id).private:
            raise CoremillError(
                f"{hub_id} exists and is public, so nothing was uploaded. Leave out `private`."
            )
        added = [CommitOperationAdd(name, content) for name, content in files.items()]
        return str(api.create_commit(hub_id, added, commit_message="Upload a coremill bundle").commit_url)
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


@contextmanager
def asking_hub(hub_id: str, revision: str | None) -> Iterator[None]:
    """Turn the hub client's errors in the block into a `CoremillError` that says what to do."""
    try:
        yield
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise CoremillError(_explain(error, hub_id, revision)) from error


def _explain(error: Exception, hub_id: str, revision: str | None) -> str:
    from huggingface_hub import errors

    # The client reports a refusal as a missing file, with the hub's answer as its cause.
    answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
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
