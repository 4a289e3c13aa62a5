"""Draw the images that an output lacks, writing one chunk while the next is sampled."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from ncsn_fast.data.pictures import SUFFIXES
from ncsn_fast.jobs.outputs import ArrayFile, PngFolder
from ncsn_fast.jobs.record import RECORD_NAME, claim, settings_of
from ncsn_fast.processes import Place
from ncsn_fast.sampling.sampler import Sampler

WRITERS = 4  # they mostly wait for the disk


class Job:
    """Processes share nothing but the folder: rank r of w takes every w-th image."""

    def __init__(
        self, sampler: Sampler, out: Path, indices: range, file_format: str | None
    ) -> None:
        self.sampler, self.indices = sampler, indices
        named = out.suffix[1:] if out.suffix in (".npz", ".npy") else None
        if out.suffix.lower() in SUFFIXES:
            raise ValueError("--out is a folder, a .npz or a .npy file; --grid makes one picture")
        if named and file_format not in (None, named):
            raise ValueError(f"{out} is no {file_format} file")
        file_format = (
            named or file_format or ("png" if sampler.is_picture and sampler.clamp else "npy")
        )
        if file_format != "npy" and not (sampler.is_picture and sampler.clamp):
            raise ValueError(
                f"{file_format} holds only pictures clamped to [0, 1]: use --format npy"
            )
        settings = settings_of(sampler) | {"format": file_format}

        if named:
            file, record = out, out.with_name(f"{out.name}.json")
            settings["first"] = indices.start
        else:
            stem = f"samples_from_{indices.start:06}" if indices.start else "samples"
            file, record = out / f"{stem}.{file_format}", out / RECORD_NAME
        self.output = (
            PngFolder(out, indices)
            if file_format == "png"
            else ArrayFile(file, indices, sampler.shape)
        )
        self.record = record
        self.is_occupied = lambda: out.exists() if named else any(out.glob(f"*.{file_format}"))
        record.parent.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(record.with_name(f".{record.name}.lock"))
        with self.lock:
            claim(record, settings, self.is_occupied())

    def run(self, place: Place, progress: bool | None) -> tuple[int, bool]:
        """How many images this process drew, and whether the output is now whole."""
        share = self.indices[place.rank :: place.world]
        with self.lock:
            missing = self.output.missing(share)
            self.output.clean(share)
        try:
            self._draw(missing, progress)
        except FloatingPointError:
            with self.lock:  # settings that gave no image must not hold the folder
                if not self.is_occupied() and not any(
                    self.output.folder.glob(f"*{self.output.suffix}")
                ):
                    self.record.unlink(missing_ok=True)
            raise
        with self.lock:
            whole = not self.output.missing(self.indices)
            if whole:
                self.output.finish()
        return len(missing), whole

    def _draw(self, missing: list[int], progress: bool | None) -> None:
        with ThreadPoolExecutor(WRITERS) as writers:
            writing: list[Future[None]] = []
            for part, images in self.sampler.chunks(missing, progress=progress):
                _wait(writing)
                pairs = zip(missing[part], images, strict=True)
                writing = [writers.submit(self.output.write, *pair) for pair in pairs]
            _wait(writing)


def _wait(writing: list[Future[None]]) -> None:
    for write in writing:
        write.result()
