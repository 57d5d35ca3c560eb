"""A trace of a few steps, for Perfetto or chrome://tracing."""

from torch.profiler import profile

from kfvision.recipe.trainer_keys import ProfileSection
from kfvision.storage import Store


class ProfilerWindow:
    def __init__(self, section: ProfileSection, store: Store, rank: int) -> None:
        self._steps = range(section.start_step, section.start_step + section.steps) if section.start_step else range(0)
        self._store, self._key = store, f"rank-{rank}.json"
        self._profile: profile | None = None

    def before(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._profile is None:
            self._profile = profile(record_shapes=True)
            self._profile.start()

    def close(self) -> None:
        recording, self._profile = self._profile, None
        if recording:
            recording.stop()
            with self._store.writing(self._key) as path:
                recording.export_chrome_trace(str(path))
