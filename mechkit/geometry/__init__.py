"""The shape of activations and of next-token distributions. Caches are read a layer at a time."""

from mechkit.geometry._lens import Lens, divergence, lens
from mechkit.geometry._profile import Profile
from mechkit.geometry._similarity import Similarity, cosines, similarity
from mechkit.geometry._spread import dimension, separation
from mechkit.geometry._trajectory import Trajectory, trajectory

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
