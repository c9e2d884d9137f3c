"""What can be read from activations, tested on groups that the probe never saw."""

from mechkit.probes.matrix import Transfer
from mechkit.probes.probing import probe
from mechkit.probes.readings import Readings
from mechkit.probes.sweep import Sweep
from mechkit.probes.target import NotTestable
from mechkit.probes.transferring import transfer

__all__ = ["NotTestable", "Readings", "Sweep", "Transfer", "probe", "transfer"]
