"""The covariance of an outcome's pseudo-observations with its normal effects integrated out, for collapsed updates."""

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from hostfactor._arrays import FloatArray, IndexArray
from hostfactor._compilation import compile_kernel


class MarginalCovariance:
    """The covariance of a task's pseudo-observations, with the normal effects integrated out.

    Given ω, the messages are observations κ/√ω of √ω η with unit noise. Effects with normal priors add to that noise,
    whose covariance becomes B = I + √ω (Φ Φᵀ + the subject variance within each subject) √ω. By the Woodbury identity,
    no matrix of the size of B is formed.

    `design` is Φᵀ, with one row per effect that has a standard normal prior.
    """

    def __init__(
        self, design: FloatArray, subjects: IndexArray, subject_variance: float, root_omega: FloatArray
    ) -> None:
        self._subjects = subjects
        self._root_omega = root_omega
        self._subject_shrinkage = None
        self.half_log_determinant = 0.0
        if subject_variance:
            omega_sums = np.bincount(subjects, root_omega**2)
            removed_fractions = 1 - (1 + subject_variance * omega_sums) ** -0.5
            self._subject_shrinkage = removed_fractions / np.maximum(omega_sums, 1e-300)
            self.half_log_determinant = np.log1p(subject_variance * omega_sums).sum() / 2

        self._design = self._whiten_subjects(design * root_omega)
        precision = self._design @ self._design.T
        precision.flat[:: len(precision) + 1] += 1
        # LAPACK is called directly, because at this size SciPy's wrappers take longer than the factorization.
        self._cholesky, status = dpotrf(precision.T, lower=True, overwrite_a=True, clean=False)
        if status:
            raise np.linalg.LinAlgError(
                f"The posterior precision of an outcome's effects is not positive definite (dpotrf returned {status})."
            )
        self.half_log_determinant += np.log(self._cholesky.diagonal()).sum()

    def whiten(self, vectors: FloatArray) -> FloatArray:
        """Return rows whose inner products equal those of `vectors` under B⁻¹.

        Each row consists of the residuals and the coefficients of a ridge regression.
        """
        vectors = self._whiten_subjects(vectors)
        coefficients = dpotrs(self._cholesky, (vectors @ self._design.T).T, lower=True, overwrite_b=True)[0].T
        return np.concatenate([vectors - coefficients @ self._design, coefficients], axis=1)

    def solve(self, vector: FloatArray) -> FloatArray:
        """Multiply `vector` by B⁻¹."""
        residuals = self.whiten(vector[None])[:, : len(vector)]
        return self._whiten_subjects(residuals)[0]

    def _whiten_subjects(self, vectors: FloatArray) -> FloatArray:
        """Multiply by the inverse square root of the subjects' part of B, which shrinks each subject's mean."""
        if self._subject_shrinkage is None:
            return vectors
        vectors = np.ascontiguousarray(vectors)
        return _shrink_subject_means(vectors, self._subjects, self._root_omega, self._subject_shrinkage)


@compile_kernel(nogil=True)
def _shrink_subject_means(
    vectors: FloatArray, subjects: IndexArray, root_omega: FloatArray, shrinkage: FloatArray
) -> FloatArray:
    residuals = np.empty_like(vectors)
    for row, vector in enumerate(vectors):
        subject_offsets = np.zeros(len(shrinkage))
        for n, subject in enumerate(subjects):
            subject_offsets[subject] += shrinkage[subject] * root_omega[n] * vector[n]
        for n, subject in enumerate(subjects):
            residuals[row, n] = vector[n] - root_omega[n] * subject_offsets[subject]
    return residuals
