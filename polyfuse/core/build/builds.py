"""From sources to launchers: found in memory, found in the disk cache, or built in parallel."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from polyfuse.core.build import progress
from polyfuse.core.build.cache import Cache, key_of
from polyfuse.core.build.threads import processors, submitted
from polyfuse.core.build.workshop import CompilerHung, Workshop
from polyfuse.core.errors import BuildError, TargetError
from polyfuse.core.options import Options
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.target.interface import SDK_VERSION, Launcher, Source, Target
from polyfuse.core.torch_internals import inductor

_MOST_JOBS = 16

_T = TypeVar("_T")
Batch = Mapping[str, Source]  # by cache key
Outcomes = dict[str, bytes | BuildError]


def build_all(
    selected: Selected, sources: Sequence[Source], options: Options
) -> list[Launcher | BuildError]:
    """A launcher for each source, or the reason why it could not be built."""
    if not sources:
        return []
    if (log := inductor.code_log()).isEnabledFor(logging.DEBUG):
        for source in sources:
            log.debug("Kernel %s:\n%s", source.name, source.text)
    keys = _keys(selected, sources)
    known, folder = selected.launchers, options.cache_dir
    found: dict[str, Launcher | BuildError] = {
        key: launcher for key in keys if (launcher := known.get((folder, key))) is not None
    }
    if wanted := {k: source for k, source in zip(keys, sources, strict=True) if k not in found}:
        cache = Cache(folder)
        found |= _load(selected.target, wanted, _obtain(selected, wanted, cache, options), cache)
        known.update({(folder, k): x for k, x in found.items() if not isinstance(x, BuildError)})
    return [found[key] for key in keys]


@contextlib.contextmanager
def preparing(target: Target, options: Options) -> Iterator[None]:
    """While the context is open, run the target's `prepare` on the idle processors."""

    def prepare(workshop: Workshop) -> None:
        with workshop:
            target.prepare(workshop)

    workshops = [Workshop(options.build_timeout) for _ in range(_jobs(options) - 1)]
    with ThreadPoolExecutor(_MOST_JOBS, "polyfuse-prepare") as pool:
        try:
            for workshop in workshops:
                submitted(pool, prepare, workshop)  # What fails here will fail again in a build.
            yield
        finally:
            for workshop in workshops:
                workshop.abort()


def artifacts(selected: Selected, sources: Sequence[Source], options: Options) -> list[bytes]:
    """The built artifact of each source."""
    keys = _keys(selected, sources)
    wanted = dict(zip(keys, sources, strict=True))
    outcomes = _obtain(selected, wanted, Cache(options.cache_dir), options)
    return _raising([outcomes[key] for key in keys])


def load_all(
    target: Target, sources: Sequence[Source], built: Sequence[bytes], options: Options
) -> list[Launcher]:
    """A launcher for each source, from an artifact that was built elsewhere."""
    keys = list(map(str, range(len(sources))))
    outcomes: Outcomes = dict(zip(keys, built, strict=True))
    wanted = dict(zip(keys, sources, strict=True))
    return _raising(list(_load(target, wanted, outcomes, Cache(options.cache_dir)).values()))


def _raising(results: list[_T | BuildError]) -> list[_T]:
    for result in results:
        if isinstance(result, BuildError):
            raise result
    return [result for result in results if not isinstance(result, BuildError)]


def _obtain(selected: Selected, sources: Batch, cache: Cache, options: Options) -> Outcomes:
    """Find or build each artifact.

    A failure may be the machine's, so none is cached on disk. A process waits for a hung build only
    once.
    """
    hangs, timeout = selected.hangs, options.build_timeout
    outcomes: Outcomes = {key: hangs[key, timeout] for key in sources if (key, timeout) in hangs}
    outcomes |= _recall(cache, sources)
    missing = {key: source for key, source in sources.items() if key not in outcomes}
    for key, outcome in _Builder(selected.target, cache, options).build(missing).items():
        outcomes[key] = outcome
        if isinstance(outcome, CompilerHung):
            hangs[key, timeout] = CompilerHung(str(outcome))  # A traceback would keep the model.
    return outcomes


def balanced_batches(sources: Batch, jobs: int, batch_size: int) -> list[Batch]:
    """Batches of about equal length of text, as few as keep every job busy to the end."""
    rounds = math.ceil(len(sources) / (batch_size * jobs))
    count = min(len(sources), rounds * jobs)
    batches: list[dict[str, Source]] = [{} for _ in range(count)]
    longest_first = sorted(sources, key=lambda key: len(sources[key].text), reverse=True)
    for position, key in enumerate(longest_first):
        lap, place = divmod(position, count)
        batches[count - 1 - place if lap % 2 else place][key] = sources[key]
    return list(batches)


def _keys(selected: Selected, sources: Sequence[Source]) -> list[str]:
    target = selected.target
    maker = selected.name, type(target).__qualname__, SDK_VERSION, target.device.type
    common = key_of(maker, target.toolchain())
    return [key_of(common, s.name, s.text, s.binary, s.facts) for s in sources]


def _recall(cache: Cache, sources: Batch) -> Outcomes:
    outcomes: Outcomes = {}
    blobs: dict[str, bytes | None] = {}
    for key in sources:
        match cache.get(key):
            case {"artifact": name}:
                if name not in blobs:
                    blobs[name] = cache.get_blob(name)
                if (artifact := blobs[name]) is not None:
                    outcomes[key] = artifact
    return outcomes


class _Builder:
    """Threads that each wait for a compiler in a child process."""

    def __init__(self, target: Target, cache: Cache, options: Options) -> None:
        self._target = target
        self._cache = cache
        self._timeout = options.build_timeout
        self._jobs = _jobs(options)
        self._pending: dict[Future[Outcomes], tuple[Batch, Workshop]] = {}

    def build(self, sources: Batch) -> Outcomes:
        outcomes: Outcomes = {}
        pool = ThreadPoolExecutor(self._jobs, "polyfuse-build")
        try:
            for batch in balanced_batches(sources, self._jobs, self._target.batch_size):
                self._start(pool, batch)
            with progress.doing(lambda: f"built {len(outcomes)} of {len(sources)} kernels"):
                while self._pending:
                    for future in wait(self._pending, 0.5, FIRST_COMPLETED).done:
                        outcomes |= self._finish(pool, future)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for _, workshop in self._pending.values():
                workshop.abort()
            pool.shutdown()
        return outcomes

    def _start(self, pool: ThreadPoolExecutor, batch: Batch) -> None:
        workshop = Workshop(self._timeout)
        self._pending[submitted(pool, self._build_batch, batch, workshop)] = batch, workshop

    def _finish(self, pool: ThreadPoolExecutor, future: Future[Outcomes]) -> Outcomes:
        batch, _ = self._pending.pop(future)
        try:
            return future.result()
        except BuildError as error:
            if len(batch) > 1:
                for key, source in batch.items():
                    self._start(pool, {key: source})
                return {}
            (key,) = batch
            return {key: error}

    def _build_batch(self, batch: Batch, workshop: Workshop) -> Outcomes:
        try:
            with workshop:
                artifacts = self._target.build(list(batch.values()), workshop)
        except OSError as error:
            raise BuildError(f"the build could not use its files: {error}") from error
        if len(artifacts) != len(batch) or not all(isinstance(a, bytes) for a in artifacts):
            name = type(self._target).__name__
            raise TargetError(f"{name}.build must give one bytes object for each source")
        names = {artifact: self._cache.put_blob(artifact) for artifact in set(artifacts)}
        for key, artifact in zip(batch, artifacts, strict=True):
            self._cache.put(key, {"artifact": names[artifact]})
        return dict(zip(batch, artifacts, strict=True))


def _load(
    target: Target, sources: Batch, outcomes: Outcomes, cache: Cache
) -> dict[str, Launcher | BuildError]:
    """Load from private copies, so that nothing done to the cache can reach running code."""
    results: dict[str, Launcher | BuildError] = {}
    paths: dict[bytes, Path] = {}
    forbids_code = os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0)
    parent = cache.private_folder() if forbids_code else None
    with tempfile.TemporaryDirectory(prefix="polyfuse-load-", dir=parent) as folder:
        for key, artifact in outcomes.items():
            if isinstance(artifact, BuildError):
                results[key] = artifact
                continue
            try:
                if artifact not in paths:
                    path = Path(folder, key_of(artifact))
                    path.write_bytes(artifact)
                    path.chmod(0o700)
                    paths[artifact] = path
                results[key] = target.load(sources[key], paths[artifact])
            except BuildError as error:
                results[key] = error
            except OSError as error:
                results[key] = BuildError(f"cannot load {sources[key].name}: {error}")
    return results


def _jobs(options: Options) -> int:
    return options.build_jobs or min(processors(), _MOST_JOBS)
