"""A rank's GPU runs below its clock, or has errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ticktrace_analysis.causes import Cause
from ticktrace_analysis.explanations.suspicion import Reading, Suspicion
from ticktrace_analysis.model.arrays import mean
from ticktrace_analysis.model.usage import Usage
from ticktrace_analysis.wording import counted, listed
from ticktrace_schemas.resources import ThrottleReason
from ticktrace_schemas.rows import Array

_REASONS = {
    ThrottleReason.APPLICATION_CLOCKS: "its clock setting",
    ThrottleReason.POWER_CAP: "its power limit",
    ThrottleReason.SOFTWARE_THERMAL | ThrottleReason.HARDWARE_THERMAL: "heat",
    ThrottleReason.POWER_BRAKE: "the power brake",
    ThrottleReason.HARDWARE_SLOWDOWN: "a hardware slowdown",
}
_SETTINGS = {_REASONS[ThrottleReason.APPLICATION_CLOCKS], _REASONS[ThrottleReason.POWER_CAP]}
_MIN_SHARE_OF_SAMPLES = 0.25  # that have a reason
_XIDS_OF_APPLICATION = {13, 31, 43, 45, 68, 109}
_MIN_CORRECTED_PER_SECOND = 1  # A sound memory has one now and then.


@dataclass(frozen=True)
class Throttled:
    """Its clock has been lowered, for reasons that NVML gives."""

    cause = Cause.DEVICE_THROTTLED

    clock: Reading  # in MHz
    reasons: list[str]
    celsius: float

    def advice(self) -> str:
        if _SETTINGS.issuperset(self.reasons):
            return "Compare its limits with the others': `nvidia-smi -q -d POWER,CLOCK`."
        return "Drain the host, and have its cooling and its power supply checked."

    def details(self) -> list[str]:
        mhz = "{:,.0f} MHz".format
        return [
            f"Its GPU ran at {mhz(self.clock.value)}{self.clock.beside_usual(mhz)}. It was held"
            f" back by {listed(self.reasons)}, at {self.celsius:.0f} °C."
        ]

    def evidence(self) -> dict[str, Any]:
        return self.clock.evidence("device_clock_mhz") | {
            "throttled_by": self.reasons,
            "device_temperature_celsius": round(self.celsius),
        }


@dataclass(frozen=True)
class Errors:
    """Its GPU has reported errors that are not the program's."""

    cause = Cause.DEVICE_ERRORS

    corrected: int
    uncorrected: int
    xid: int | None  # the last

    def advice(self) -> str:
        return "Drain the host, and have that GPU tested: `dcgmi diag -r 3`."

    def details(self) -> list[str]:
        counts = {"corrected ECC error": self.corrected, "uncorrected ECC error": self.uncorrected}
        errors = [counted(count, name) for name, count in counts.items() if count]
        if self.xid:
            errors.append(f"Xid {self.xid}")
        return [f"Its GPU reported {listed(errors)}."]

    def evidence(self) -> dict[str, Any]:
        return {
            "ecc_corrected": self.corrected,
            "ecc_uncorrected": self.uncorrected,
            "xid": self.xid,
        }


def throttling(suspicion: Suspicion) -> Throttled | None:
    """A busy GPU is usually at its power limit, so its clock has to be lower than is usual."""
    clock = suspicion.read(_clock_mhz)
    if not (suspicion.is_in_compute and clock.usual > 0):
        return None
    if not suspicion.accounts_for(-clock.excess / clock.usual):
        return None
    levels = suspicion.during.levels("device_throttle_reasons")[:, suspicion.suspects]
    samples = levels[~np.isnan(levels)].astype(int)
    reasons = [
        reason
        for bits, reason in _REASONS.items()
        if (samples & bits > 0).mean() >= _MIN_SHARE_OF_SAMPLES
    ]
    if not reasons:
        return None
    celsius = suspicion.read(lambda usage: usage.level("device_temperature_celsius")).value
    return Throttled(clock, reasons, celsius)


def errors(suspicion: Suspicion) -> Errors | None:
    """They count only on a rank that is late in its own work: some GPU of a large job has any."""
    if not (suspicion.has_culprit and suspicion.is_in_compute):
        return None

    def total(name: str) -> int:
        return int(np.nansum(suspicion.during.total(name)[suspicion.suspects]))

    rate = suspicion.read(lambda usage: usage.per_second("device_ecc_corrected"))
    is_new = suspicion.during.levels("device_xids")[:, suspicion.suspects] > 0
    xids = suspicion.during.levels("device_last_xid")[:, suspicion.suspects][is_new].astype(int)
    xid = next((each for each in xids.tolist()[::-1] if each not in _XIDS_OF_APPLICATION), None)
    uncorrected = total("device_ecc_uncorrected")
    if not (xid or uncorrected or rate.excess >= _MIN_CORRECTED_PER_SECOND):
        return None
    return Errors(total("device_ecc_corrected"), uncorrected, xid)


def _clock_mhz(usage: Usage) -> Array:
    """The mean, since heat lowers a clock in bursts; NaN for a rank whose GPU was not read."""
    levels = usage.levels("device_clock_mhz")
    clock_mhz = mean(np.where(levels > 0, levels, np.nan), axis=0)
    return np.where(clock_mhz > 0, clock_mhz, np.nan)
