"""Keep the session's hooks, and other plugins' servers and threads, out of a rank. They belong to pytest's own process.

A rank must still configure its plugins, as fixtures and markers depend on that. Its session is never finished.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import pytest
from _pytest.fixtures import getfixturemarker

from hangproof.model.ownership import library_of
from hangproof.rank.patching import patched

_MAKE_TESTS = {"pytest_generate_tests", "pytest_pycollect_makeitem", "pytest_pyfunc_call"}
_RUN_TESTS = {"pytest_runtest_setup", "pytest_runtest_call"}
_STARTS_A_SERVICE = ((threading.Thread, "start"), (socket.socket, "bind"), (subprocess.Popen, "__init__"))


class _NotHere(BaseException):
    """Ends a hook that is about to start a service."""


def configure(config: pytest.Config) -> None:
    """Call `pytest_configure`, and drop each plugin that would start a service in it."""
    for hook in _hooks_of_others(config, "pytest_configure"):
        if not _is_conftest(config, hook.plugin):  # the test needs those, and they can ask `in_rank`
            _guard(config, hook)
    config._do_configure()


def start_session(session: pytest.Session) -> None:
    """Call `pytest_sessionstart` for pytest itself, and for installed plugins that have a part in the test."""
    config, skipped = session.config, []
    for hook in _hooks_of_others(config, "pytest_sessionstart"):
        plugin = hook.plugin
        has_a_part = _is_needed(config, plugin) or _RUN_TESTS & _hook_names(config, plugin)
        if _is_conftest(config, plugin) or (has_a_part and _is_users(hook.function)):
            skipped.append(plugin)
        elif has_a_part:
            _guard(config, hook)
        else:  # its other hooks would count on this one
            config.pluginmanager.unregister(plugin)
    config.pluginmanager.subset_hook_caller("pytest_sessionstart", skipped)(session=session)


def skip_collection_finish(config: pytest.Config) -> None:
    """That hook is where the user's code prepares for all the tests."""
    for hook in _hooks_of_others(config, "pytest_collection_finish"):
        if _is_users(hook.function) and not _is_a_wrapper(hook):
            hook.function = lambda *_: None


def _guard(config: pytest.Config, hook: Any) -> None:
    plugins, function = config.pluginmanager, hook.function

    def stop_unless_needed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_needed(config, hook.plugin):
            return original(*args, **kwargs)
        raise _NotHere

    @functools.wraps(function)
    def guarded(*args: Any) -> None:
        before = plugins.get_plugins()
        try:
            with contextlib.ExitStack() as undo:
                for owner, name in _STARTS_A_SERVICE:
                    undo.enter_context(patched(owner, name, stop_unless_needed))
                function(*args)
        except _NotHere:
            for plugin in filter(plugins.is_registered, [hook.plugin, *(plugins.get_plugins() - before)]):
                plugins.unregister(plugin)

    if not _is_a_wrapper(hook):
        hook.function = guarded


def _hooks_of_others(config: pytest.Config, name: str) -> list[Any]:
    ours = ("_pytest.", "hangproof.")
    hooks = getattr(config.hook, name).get_hookimpls()
    return [hook for hook in hooks if not getattr(hook.function, "__module__", "").startswith(ours)]


def _is_needed(config: pytest.Config, plugin: object) -> bool:
    """Whether a test may not exist or run without it."""
    members = vars(plugin if inspect.ismodule(plugin) else type(plugin)).values()
    return bool(_MAKE_TESTS & _hook_names(config, plugin)) or any(map(getfixturemarker, members))


def _hook_names(config: pytest.Config, plugin: object) -> set[str]:
    return {caller.name for caller in config.pluginmanager.get_hookcallers(plugin) or ()}


def _is_conftest(config: pytest.Config, plugin: object) -> bool:
    return plugin in config.pluginmanager._conftest_plugins


def _is_users(function: object) -> bool:
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    return not (file and library_of(file))


def _is_a_wrapper(hook: Any) -> bool:
    return bool(hook.wrapper or hook.hookwrapper)
