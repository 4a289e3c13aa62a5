"""Draw the images that an output lacks, writing one chunk while the next is sampled."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ncsn_fast.processes import Place
from ncsn_fast.sampling.sampler import Known, Sampler
from ncsn_fast.sampling.to_disk.outputs import Output
from ncsn_fast.sampling.to_disk.record import Record, settings_of

WRITERS = 4  # they mostly wait for the disk


class Job:
    """Samples the images that an output lacks, and writes them.

    Processes share nothing but the folder: rank r of w takes every w-th image. `settings` go into
    the record, beside the sampler's. `has_images` tells whether any finished image depends on that
    record.
    """

    def __init__(
        self,
        sampler: Sampler,
        output: Output,
        record: Record,
        settings: Mapping[str, Any],
        has_images: Callable[[], bool],
        known: Known | None = None,
    ) -> None:
        self.sampler, self.output, self.record = sampler, output, record
        self.has_images, self.known = has_images, known
        with record.lock:
            any_precision = sampler.asked_precision is None
            record.claim({**settings_of(sampler), **settings}, has_images(), any_precision)

    def run(self, place: Place, progress: bool | None) -> tuple[int, bool]:
        """Sample and write this process's missing images.

        Returns how many it sampled, and whether the whole output is now complete.
        """
        output, lock = self.output, self.record.lock
        share = output.indices[place.rank :: place.world]
        with lock:
            missing = output.missing(share)
            output.clean(share)
        try:
            self._draw(missing, progress if place.rank == 0 else False)
        except FloatingPointError:
            with lock:  # if no image was written, free the folder for a run with other settings
                if not self.has_images():
                    self.record.path.unlink(missing_ok=True)
            raise
        with lock:
            lacking = output.missing(output.indices)
            if any(index in share for index in lacking):
                raise FileNotFoundError(
                    f"images were removed from {output.folder} meanwhile: run the command again"
                )
            if not lacking:
                output.finish()
        return len(missing), not lacking

    def _draw(self, missing: list[int], progress: bool | None) -> None:
        with ThreadPoolExecutor(WRITERS) as writers:
            writing: list[Future[None]] = []
            for part, images in self.sampler.chunks(missing, known=self.known, progress=progress):
                _wait(writing)
                pairs = zip(missing[part], images, strict=True)
                writing = [writers.submit(self.output.write, *pair) for pair in pairs]
            _wait(writing)


def _wait(writing: list[Future[None]]) -> None:
    for write in writing:
        write.result()
