"""Settings. Each has one name: in ``configure()``, as a flag, as ``PREHEAT_<NAME>`` and in ``[tool.preheat]``."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preheat import wording
from preheat.errors import SettingsError
from preheat.process import State


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return word

    return parse


def _path(value: object) -> Path:
    # A .env file leaves blanks and carriage returns at the end of a value.
    value = value.strip() if isinstance(value, str) else value
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("expected a path")
    return Path(os.path.expanduser(value))


def _text(value: object) -> str:
    text = str(value).strip() if isinstance(value, str | int) and not isinstance(value, bool) else ""
    if not text or not text.isprintable():
        raise ValueError("expected a line of text")
    return text


def _texts(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(_text(os.fspath(part) if isinstance(part, os.PathLike) else part) for part in parts)


def _amount(units: Mapping[str, float], example: str) -> Callable[[object], float]:
    def parse(value: object) -> float:
        found = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)", str(value).strip().lower())
        if found is None or found[2] not in units or not float(found[1]):
            raise ValueError(f"expected an amount above 0, such as {example}")
        return float(found[1]) * units[found[2]]

    return parse


parse_seconds = _amount({"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}, "1.5, 500ms or 30d")
_BYTE_UNITS = {"": 1, "b": 1} | {
    letter + suffix: (1024 if "i" in suffix else 1000) ** power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}


def parse_bytes(value: object) -> int:
    return round(_amount(_BYTE_UNITS, "500MB or 10GB")(value))


def _count(value: object) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError("expected a whole number")
    return int(str(value))


def _setting(default: Any, parse: Callable[[object], object], about: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "about": about})


@dataclass(frozen=True)
class Settings:
    dir: Path | None = _setting(None, _path, "folder of the local store")
    remote: str | None = _setting(None, _text, "a shared store: a folder, or a redis, rediss, s3, gs or az URL")
    journal: str | None = _setting(None, _text, "a shared store that gets each process's counters and misses")
    on_miss: str = _setting(
        "compile", _one_of("compile", "background", "eager", "error"), "compile, background, eager or error"
    )
    regions: str = _setting("off", _one_of("off", "auto"), "auto compiles a model's repeated block once (default: off)")
    job: str | None = _setting(None, _text, "name that the profile is kept under (default: the program's)")
    tag: str = _setting("", _text, "keeps profiles of one job apart")
    read_profile: str | None = _setting(None, _text, "a named profile to steer by, beside the job's")
    write_profile: str | None = _setting(None, _text, "a named profile to record to, beside the job's")
    record: bool = _setting(True, _switch, "count the shapes of calls for the profile (default: on)")
    static_budget: int = _setting(3, _count, "static variants to try for each frame's hot shapes (default: 3)")
    max_size: int = _setting(10**10, parse_bytes, "size past which the local store evicts (default: 10GB)")
    timeout: float = _setting(1.5, parse_seconds, "longest wait for the remote store (default: 1.5 s)")
    lease_wait: float = _setting(300.0, parse_seconds, "longest wait for another process's compile (default: 300 s)")
    target: str = _setting(
        "native",
        _one_of("native", "x86-64-v2", "x86-64-v3", "x86-64-v4"),
        "CPUs to build for: native, x86-64-v2, x86-64-v3 or x86-64-v4",
    )
    readonly: bool = _setting(False, _switch, "never write to the store")
    remote_readonly: bool = _setting(False, _switch, "never write to the remote store")
    trusted_keys: tuple[str, ...] = _setting((), _texts, "load only code that one of these public keys has signed")
    signing_key: Path | None = _setting(None, _path, "file of the private key to sign with")
    disable: bool = _setting(False, _switch, "behave as plain torch.compile")
    trust_dir: bool = _setting(False, _switch, "use a store that other users can write to")
    strict: bool = _setting(False, _switch, "raise preheat's warnings as errors")
    verbose: bool = _setting(False, _switch, "print each hit and miss as it happens")
    check: bool = _setting(False, _switch, "compare each replayed graph's first result with a fresh compile's")


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}

_PATHS_OR_SECRETS = ("remote", "journal", "trusted_keys")
_NEVER_QUOTED = (*_PATHS_OR_SECRETS, "signing_key")
# Kubernetes sets these in every pod, for each Service whose name begins with "preheat".
_OF_A_SERVICE = r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)"

# Changes that one thread has made for the time of a block.
_overrides: ContextVar[Mapping[str, Any] | None] = ContextVar("overrides", default=None)


class Choices(State):
    """What ``configure()`` was given, and the settings that came of it."""

    def __init__(self) -> None:
        self.configured: dict[str, object] = {}
        self.resolved: Settings | None = None
        self.reads_project_file = True


def variable(name: str) -> str:
    return f"PREHEAT_{name.upper()}"


def _under(base: Path, text: str) -> str:
    """Returns a path made absolute against ``base``. A URL or a key stays as it is."""
    return text if ":" in text else os.path.abspath(base / os.path.expanduser(text))


def parse(name: str, value: object, place: str, base: Path | None = None) -> object:
    """Returns a setting's value, checked and converted. ``place`` names its source in an error.

    A relative path is taken from ``base``, or else from the working folder.
    """
    if name not in FIELDS:
        raise SettingsError(f"{place}: there is no setting {name!r}; the settings are {', '.join(FIELDS)}")
    try:
        # `docker run --env-file` keeps quotes. They would make any path a relative one.
        if (
            name in ("dir", *_NEVER_QUOTED)
            and isinstance(value, str)
            and re.fullmatch(r"""(["']).*\1""", value.strip())
        ):
            raise ValueError("leave out the quotes around it")
        parsed = FIELDS[name].metadata["parse"](value)
    except ValueError as error:
        shown = "this" if name in _NEVER_QUOTED else repr(value)
        raise SettingsError(f"{place}: {name} cannot be {shown}: {error}") from None
    if name in _PATHS_OR_SECRETS:
        base = base or Path()
        return tuple(_under(base, it) for it in parsed) if isinstance(parsed, tuple) else _under(base, parsed)
    if isinstance(parsed, Path):
        return Path(os.path.abspath(parsed if base is None else base / parsed))
    return parsed


def project_file() -> Path | None:
    """Returns the nearest pyproject.toml at or above the working folder."""
    try:
        here = Path.cwd()
    except OSError:
        return None
    files = (folder / "pyproject.toml" for folder in (here, *here.parents))
    return next((file for file in files if os.path.isfile(file)), None)


def _from_project() -> dict[str, object]:
    file = project_file()
    if file is None or not os.access(file, os.R_OK):
        return {}
    raw = file.read_bytes()
    # Another tool's broken table is not our error to raise.
    if b"preheat" not in raw.replace(b"\0", b""):
        return {}
    import tomllib

    try:
        table = tomllib.loads(raw.decode("utf-8-sig")).get("tool", {}).get("preheat", {})
    except UnicodeDecodeError:
        raise SettingsError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file}: {error}") from None
    if not isinstance(table, dict):
        raise SettingsError(f"{file}: tool.preheat must be a table")
    named = {key.replace("-", "_"): value for key, value in table.items()}
    return {name: parse(name, value, f"{file} [tool.preheat]", file.parent) for name, value in named.items()}


def _from_environment() -> dict[str, object]:
    texts = {name: os.environ.get(variable(name), "") for name in FIELDS}
    return {name: parse(name, text, variable(name)) for name, text in texts.items() if text.strip()}


def stray_variables() -> list[str]:
    """Returns a message for each variable that looks like one of ours and names no setting. It shows no value."""
    known = [variable(name) for name in FIELDS]
    ours = (name for name in os.environ if name.upper().startswith("PREHEAT_") and name not in known)
    messages = []
    for name in sorted(name for name in ours if not re.fullmatch(_OF_A_SERVICE, name)):
        import difflib

        stem = name.lower().removeprefix("preheat_")
        near = difflib.get_close_matches(stem, FIELDS, 1, 0.75) or [it for it in FIELDS if it in stem.split("_")]
        hint = f"did you mean {variable(near[0])}?" if near else "`preheat run --help` lists the settings"
        messages.append(f"{wording.printable(name)} is set, but is no setting; {hint}")
    return messages


def layers() -> dict[str, Mapping[str, object]]:
    """Returns what each source sets, the weakest source first."""
    choices = Choices.get()
    project = _from_project() if choices.reads_project_file else {}
    return {"pyproject.toml": project, "environment": _from_environment(), "flag or code": choices.configured}


def as_they_stand() -> Settings:
    """Returns the settings as they would be read now. Unlike ``current``, it does not fix them for later."""
    values: dict[str, Any] = {}
    for layer in layers().values():
        values.update(layer)
    return Settings(**values)


@contextlib.contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    """Changes settings for the time of the block, and for this thread alone."""
    token = _overrides.set({**(_overrides.get() or {}), **changes})
    try:
        yield
    finally:
        _overrides.reset(token)


def current() -> Settings:
    """Returns the settings in force. Files and variables are read at the first use, and again by ``configure()``."""
    choices, changes = Choices.get(), _overrides.get()
    if choices.resolved is None:
        choices.resolved = as_they_stand()
    return dataclasses.replace(choices.resolved, **changes) if changes else choices.resolved


def configure(**changes: object) -> None:
    """Changes settings for this process. ``None`` gives a setting back to the environment and pyproject.toml."""
    choices = Choices.get()
    parsed = {
        name: None if value is None and name in FIELDS else parse(name, value, "preheat.configure()")
        for name, value in changes.items()
    }
    for name, value in parsed.items():
        if value is None:
            choices.configured.pop(name, None)
        else:
            choices.configured[name] = value
    choices.resolved = as_they_stand()


def as_text(value: object) -> str:
    """Returns a value as its environment variable would give it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
