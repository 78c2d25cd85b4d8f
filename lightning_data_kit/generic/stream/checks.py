"""Check a stream."""

from lightning_data_kit.generic.checks import SampleInspector
from lightning_data_kit.inspection import Place, Survey
from lightning_data_kit.messages import progress


class StreamInspector(SampleInspector):
    """Reads each split of a stream once, and finds exact copies."""

    def survey(self, split: str) -> Survey:
        samples = progress(self.module.datapipe(split), f"Reading {split}")
        return self.gathered(split, enumerate(map(self.look, samples)))

    def place(self, split: str, index: int) -> Place:
        return Place(f"sample {index} of {split}")
