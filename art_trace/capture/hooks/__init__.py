"""Patches to other libraries. Nothing is patched until a trajectory opens or routing is set."""

from __future__ import annotations

import os
import threading

from art_trace.capture.hooks import for_aiohttp, for_httpx, for_requests, processes, threads
from art_trace.capture.hooks.imports import PatchOnImport

_patcher = PatchOnImport(
    {
        "httpx2._client": for_httpx.patch,
        "httpx._client": for_httpx.patch,
        "requests.sessions": for_requests.patch,
        "aiohttp.client": for_aiohttp.patch,
        "threading": threads.patch_threading,
        "concurrent.futures.thread": threads.patch_thread_pool,
        "concurrent.futures.process": processes.patch_process_pool,
        "multiprocessing.pool": processes.patch_pool,
        "multiprocessing.spawn": processes.patch_spawn,
    }
)
_installing = threading.RLock()
_installed = threading.Event()


def install() -> None:
    """Patch each library now if it is loaded, else when it is imported. Later calls are free."""
    if _installed.is_set():
        return
    with _installing:
        if not _installed.is_set():
            _patcher.start()
            os.register_at_fork(before=processes.note_fork)
            _installed.set()
