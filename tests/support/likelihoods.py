"""The binary and Gaussian likelihoods by name, for parametrized tests."""

from hostfactor._likelihoods import BINARY_LIKELIHOODS, GaussianLikelihood

LIKELIHOODS = {**BINARY_LIKELIHOODS, "gaussian": GaussianLikelihood()}
