"""Simulated catalogues with their true values."""

from pyhier.simulation.catalogs import simulate
from pyhier.simulation.sample import Simulation, output_paths

__all__ = ["Simulation", "output_paths", "simulate"]
