"""The shape of activations and of next-token distributions. Caches are read a layer at a time."""

from mechkit.geometry.divergences import divergence
from mechkit.geometry.fitted_lens import FittedLens
from mechkit.geometry.jacobians import fit_lens
from mechkit.geometry.lens_files import load_lens
from mechkit.geometry.lens_result import Lens
from mechkit.geometry.logit_lens import lens
from mechkit.geometry.profiles import Profile
from mechkit.geometry.similarities import Similarity, cosines, similarity
from mechkit.geometry.spreads import dimension, separation
from mechkit.geometry.trajectories import Trajectory, trajectory

__all__ = [
    "FittedLens",
    "Lens",
    "Profile",
    "Similarity",
    "Trajectory",
    "cosines",
    "dimension",
    "divergence",
    "fit_lens",
    "lens",
    "load_lens",
    "separation",
    "similarity",
    "trajectory",
]
