"""Runs an unchanged command-line script again and again inside one interpreter.

stepcheck starts it as `python -c THIS SCRIPT` or `python -c THIS -m MODULE`. Each
line of standard input asks for one run, and is answered on standard output:

    {"id": 1, "args": ["-t", "64"], "fresh": false}
    {"id": 1, "status": 0, "output": "total time: 0.01\\n", "own_modules": false}

The script gets new globals for every run, and what it imports stays loaded. "fresh"
drops its own modules first: those that are not part of an installed library.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

# -c puts the working directory first, where a user's json.py would shadow the library's.
CWD_ON_PATH = sys.path[:1] == [""]
if CWD_ON_PATH:
    del sys.path[0]

import contextlib
import json
import os
import runpy
import tempfile
import traceback
import types
from collections.abc import Iterator
from typing import TextIO


class Script:
    """What Python was asked to run: [FILE] or ["-m", MODULE]."""

    def __init__(self, target: list[str]) -> None:
        self.name = target[-1]
        self.is_module = target[0] == "-m"
        self.code: types.CodeType | None = None
        self.directory = os.getcwd()
        if CWD_ON_PATH:
            home = os.path.dirname(os.path.realpath(self.name))
            sys.path.insert(0, self.directory if self.is_module else home)
        self.path = list(sys.path)

    def run(self, args: list[str]) -> int:
        """Runs the script, and returns the status that its process would have had."""
        sys.argv = [self.name, *args]
        os.chdir(self.directory)
        sys.path[:] = self.path
        try:
            self.execute()
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return int(stop.code or 0)
            print(stop.code, file=sys.stderr)
            return 1
        except Exception as error:
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals is globals():
                trace = trace.tb_next
            traceback.print_exception(type(error), error, trace)
            return 1
        return 0

    def execute(self) -> None:
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            return
        path = os.path.abspath(self.name)
        if self.code is None:
            with open(path, "rb") as source:
                self.code = compile(source.read(), path, "exec", dont_inherit=True)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = path
        exec(self.code, main.__dict__)


class OwnModules:
    """Tells the script's own modules from libraries, which are never imported twice."""

    def __init__(self, script: Script) -> None:
        self.package = script.name.partition(".")[0] if script.is_module else None
        self.standard = os.path.dirname(os.__file__) + os.sep
        self.loaded = len(sys.modules)
        self.preloaded = set(sys.modules)
        self.own: list[str] = []

    def names(self) -> list[str]:
        if len(sys.modules) != self.loaded:
            self.loaded = len(sys.modules)
            self.own = self.find()
        return self.own

    def find(self) -> list[str]:
        new = {name: vars(module).get("__file__") or "" for name, module in self.imported()}
        # Compiled code cannot be loaded twice, so its whole package stays.
        compiled = {top(name) for name, file in new.items() if file.endswith((".so", ".pyd"))}
        own = {top(name) for name, file in new.items() if self.is_own(name, file)} - compiled
        return [name for name in new if top(name) in own]

    def imported(self) -> list[tuple[str, types.ModuleType]]:
        return [
            (name, module)
            for name, module in list(sys.modules.items())
            if name not in self.preloaded and isinstance(module, types.ModuleType)
        ]

    def is_own(self, name: str, file: str) -> bool:
        installed = file.startswith(self.standard) or "site-packages" in file or "dist-packages" in file
        return top(name) == self.package or (os.path.isabs(file) and not installed)

    def drop(self) -> None:
        for name in self.names():
            sys.modules.pop(name, None)
        self.loaded = -1


def top(name: str) -> str:
    return name.partition(".")[0]


class Stream:
    """sys.stdout or sys.stderr, which a script may replace, detach or close."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self.descriptor = name, descriptor
        self.spare = os.dup(descriptor)
        self.stream: TextIO = getattr(sys, name)

    def restore(self) -> None:
        with contextlib.suppress(ValueError, AttributeError, OSError):
            getattr(sys, self.name).flush()
        setattr(sys, self.name, self.stream)  # a replacement may close things as it goes
        os.dup2(self.spare, self.descriptor)
        try:
            self.stream.flush()
        except ValueError:
            self.stream = open(self.descriptor, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
            setattr(sys, self.name, self.stream)


class Output:
    """Catches descriptor 1, so that it sees what C code and child processes print too."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        os.dup2(self.file.fileno(), 1)
        self.streams = [Stream("stdout", 1), Stream("stderr", 2)]
        self.flush_c = None
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            self.flush_c = ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush

    def take(self) -> str:
        """Returns what has been printed since the last call."""
        for stream in self.streams:
            stream.restore()
        if self.flush_c:
            self.flush_c(None)
        self.file.seek(0)
        printed = self.file.read()
        self.file.seek(0)
        self.file.truncate()
        return printed.decode(errors="replace")


@contextlib.contextmanager
def no_new_log_handlers() -> Iterator[None]:
    """Keeps a script that adds a handler on each run from printing its lines ever more often."""
    logging = sys.modules.get("logging")
    loggers = [logging.root, *logging.root.manager.loggerDict.values()] if logging else []
    before = [(logger, len(logger.handlers)) for logger in loggers if getattr(logger, "handlers", None)]
    yield
    for logger, count in before:
        del logger.handlers[count:]


def serve(target: list[str]) -> None:
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = Output()
        script = Script(target)
        modules = OwnModules(script)
        for line in requests:
            request = json.loads(line)
            if request.get("fresh", False):
                modules.drop()
            with no_new_log_handlers():
                status = script.run(request["args"])
            reply = {
                "id": request["id"],
                "status": status,
                "output": output.take(),
                "own_modules": bool(modules.names()),
            }
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1:])
