"""Monitors: a probe with a threshold whose false-alarm rate is bounded."""

from mechkit.monitors.alarms import Alarms
from mechkit.monitors.calibrated import Monitor
from mechkit.monitors.calibrating import monitor

__all__ = ["Alarms", "Monitor", "monitor"]
