import pytest

from hostfactor._inference.gibbs import chains


class SweepCounter:
    """Counts the sweeps of one sampler type in this process, and can interrupt them as Ctrl-C would."""

    def __init__(self, monkeypatch, sampler_type):
        self.count = 0
        self._monkeypatch = monkeypatch
        self._limit = None
        run_sweep = sampler_type.run_sweep

        def run_counted_sweep(*arguments):
            if self.count == self._limit:
                self._limit = None
                raise KeyboardInterrupt
            self.count += 1
            return run_sweep(*arguments)

        monkeypatch.setattr(sampler_type, "run_sweep", run_counted_sweep)

    def interrupt_after(self, n_sweeps):
        """Allow `n_sweeps` more sweeps, each followed by a checkpoint, and then raise once."""
        self._limit = self.count + n_sweeps
        self._monkeypatch.setattr(chains, "CHECKPOINT_INTERVAL_SECONDS", 0)

    def reset(self):
        """Restart the count, and save checkpoints only at the end of a chain."""
        self.count = 0
        self._monkeypatch.setattr(chains, "CHECKPOINT_INTERVAL_SECONDS", float("inf"))


@pytest.fixture
def count_sweeps(monkeypatch):
    """Return a function that installs a `SweepCounter` on a sampler type."""
    return lambda sampler_type: SweepCounter(monkeypatch, sampler_type)
