"""Ways in which a job would reach the live project in spite of its snapshot, as far as can be seen at submission."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from glob import escape, glob
from itertools import islice
from shutil import which

from gpuce.workspace.layout import folders_above, is_within, some_of
from gpuce.workspace.listing import ProjectFiles

# What pip, uv, setuptools, hatchling and the like leave among the packages, to lead to a project's own files.
_EDITABLE = re.compile(r".*\.pth|.*\.egg-link|_.*editable.*\.py")
_LONGEST_FILE = 1 << 20
_BETWEEN_WORDS = re.compile(r"""[\s=,:;&|<>()'"`]+""")
_MOST_WORDS = 5000
_SCRIPTS = ".py", ".sh", ".ipynb", ".R", ".jl"


class BypassFinder:
    """`cwd` is the job's folder in the live project."""

    def __init__(self, project: str, files: ProjectFiles, cwd: str) -> None:
        self._project, self._files, self._cwd = project, files, cwd
        names = "|".join(map(re.escape, {project, os.path.realpath(project)}))
        self._mention = re.compile(rf"""(?<![\w./-])(?:{names})(?![\w.-])(/[^\s:;,'"()]*)?""")

    def in_texts(self, texts: Mapping[str, Sequence[str]]) -> list[str]:
        """They are by what they are, as in `the command`."""
        return [
            f"--snapshot: {what} names {some_of([os.path.normpath(f'{self._project}/{one}') for one in found])}, "
            "which is the live project and not its copy; use a relative path"
            for what, some in texts.items()
            if (found := list(dict.fromkeys(path for text in some for path in self._frozen_in(text))))
        ]

    def on_a_host(self, texts: Mapping[str, Sequence[str]]) -> list[str]:
        """For a project that travels, in place of all the others."""
        return [
            f"{what} names {some_of(found)} by its path on this machine, and on a host the project is elsewhere; "
            "use a relative path"
            for what, some in texts.items()
            if (found := list(dict.fromkeys(one[0] for text in some for one in self._mention.finditer(text))))
        ]

    def named_in(self, texts: Iterable[str]) -> list[str]:
        """The project's files and folders that some word stands for, whether or not they are copied."""
        words = dict.fromkeys(word for text in texts for word in (text, *_BETWEEN_WORDS.split(text)) if word)
        places = (os.path.normpath(os.path.join(self._cwd, word)) for word in islice(words, _MOST_WORDS))
        inside = (place for place in places if place.startswith(f"{self._project}/") and place != self._cwd)
        return sorted({place[len(self._project) + 1 :] for place in inside if os.path.lexists(place)})

    def in_command(self, words: Sequence[str]) -> list[str]:
        paths = (os.path.normpath(os.path.join(self._cwd, word)) for word in words if word.endswith(_SCRIPTS))
        own = [os.path.relpath(path, self._project) for path in paths if os.path.isfile(path)]
        ignored = [path for path in own if not path.startswith("../") and self._is_ignored(path)]
        return [f"--snapshot: git ignores {path}, so the job runs the live one" for path in ignored[:1]]

    def in_installs(self, program: str, environ: Mapping[str, str]) -> list[str]:
        """`environ` is the job's."""
        first = [
            os.path.relpath(os.path.join(self._cwd, entry), self._project)
            for entry in environ.get("PYTHONPATH", "").split(":")
            if entry and not os.path.isabs(entry)
        ]
        for path in self._editable_files(program, environ):
            for folder in self._imported_by(path):
                if folder not in first:
                    relative = os.path.relpath(f"{self._project}/{folder}", self._cwd)
                    return [
                        f"--snapshot: an editable install ({path}) imports from the live project, which bypasses "
                        f"the snapshot; add --env PYTHONPATH={relative} to import from the copy"
                    ]
        return []

    def in_uv(self, text: str, environ: Mapping[str, str]) -> list[str]:
        """uv installs the project that it finds itself in, which is the copy, into the live environment."""
        syncs = (
            re.search(r"\buv (run|sync)\b", text) and "--no-sync" not in text and "UV_NO_SYNC" not in environ
        )
        own = (path for path in self._editable_files("", {}) if path.startswith(f"{self._project}/.venv/"))
        if not (syncs and any(folder for path in own for folder in self._imported_by(path))):
            return []
        return [
            "--snapshot: uv would install the copy into your .venv, so that your own runs import the old files; "
            "use `uv run --no-sync`"
        ]

    def _frozen_in(self, text: str) -> Iterator[str]:
        """Ignored files are live anyway, and new ones may as well be."""
        for match in self._mention.finditer(text):
            path = os.path.normpath("." + (match[1] or ""))
            if path == "." or path in self._files.sizes or path in self._files.folders:
                yield path

    def _is_ignored(self, path: str) -> bool:
        return self._files.sizes.keys().isdisjoint([path, *folders_above(path)])

    def _editable_files(self, program: str, environ: Mapping[str, str]) -> Iterator[str]:
        search = ":".join(os.path.join(self._cwd, folder) for folder in environ.get("PATH", "").split(":"))
        programs = [os.path.join(self._cwd, program) if "/" in program else program, "python", "python3"]
        prefixes = [
            *(
                os.path.dirname(os.path.dirname(path))
                for name in programs
                if (path := which(name, path=search))
            ),
            *(environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONUSERBASE")),
            # Where `uv run` and `pip install --user` have theirs.
            f"{self._project}/.venv",
            environ.get("HOME", "") + "/.local",
            "/usr/local",
        ]
        for prefix in dict.fromkeys(filter(None, prefixes)):
            for packages in glob(f"{escape(os.path.normpath(prefix))}/lib/python*/*-packages"):
                with suppress(OSError):
                    yield from (
                        f"{packages}/{name}"
                        for name in sorted(os.listdir(packages))
                        if _EDITABLE.fullmatch(name)
                    )

    def _imported_by(self, path: str) -> Iterator[str]:
        """The project's folders that would have to be on PYTHONPATH in its place."""
        if not os.path.isfile(path):
            return
        with suppress(OSError), open(path, errors="surrogateescape") as file:
            text = file.read(_LONGEST_FILE)
            # A finder has the path of each package, and the others have a line for each folder of packages.
            places = (
                map(os.path.dirname, re.findall(r"""["'](/[^"'\n]+?)(?:/__init__\.py)?["']""", text))
                if path.endswith(".py")
                else (os.path.join(os.path.dirname(path), line) for line in text.splitlines() if line)
            )
            root = os.path.realpath(self._project)
            for place in places:
                if "\0" not in place and is_within(place := os.path.realpath(place), root):
                    folder = os.path.relpath(place, root)
                    if folder == "." or folder in self._files.folders:
                        yield folder
