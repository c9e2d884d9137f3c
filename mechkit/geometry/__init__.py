"""The shape of activations and of next-token distributions. Caches are read a layer at a time."""

from mechkit.geometry.logit_lens import Lens, divergence, lens
from mechkit.geometry.profiles import Profile
from mechkit.geometry.similarities import Similarity, cosines, similarity
from mechkit.geometry.spreads import dimension, separation
from mechkit.geometry.trajectories import Trajectory, trajectory

__all__ = [
    "Lens",
    "Profile",
    "Similarity",
    "Trajectory",
    "cosines",
    "dimension",
    "divergence",
    "lens",
    "separation",
    "similarity",
    "trajectory",
]
