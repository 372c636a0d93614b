"""The fitted attributes of the estimators, which present a `FittedModel` in the conventions of scikit-learn."""

import numpy as np

from hostfactor._data.view import make_view_slices
from hostfactor._diagnostics import Severity, get_messages
from hostfactor._model import tables
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.intervals import compute_loading_intervals


class FittedAttributesMixin:
    """Sets the attributes that end in an underscore. `_docstrings.ATTRIBUTES` describes them."""

    model_: FittedModel

    def _set_fitted_attributes(self, model: FittedModel) -> None:
        self.model_ = model
        self._set_input_attributes(model)
        self._set_factor_attributes(model)
        self._set_record_attributes(model)
        self._set_gibbs_attributes(model)
        self._set_ibp_attributes(model)

    def _set_input_attributes(self, model: FittedModel) -> None:
        widths = [view.n_inputs for view in model.views]
        self.n_features_in_ = sum(widths)
        self.views_ = dict(zip(model.view_names, make_view_slices(widths), strict=True))
        scales = {view.name: view.scale for view in model.views}
        self.scale_ = scales if len(scales) > 1 else model.views[0].scale
        self.__dict__.pop("feature_names_in_", None)
        if all(view.input_genes is not None for view in model.views):
            names = [model.get_gene_prefix(view) + np.array(view.input_genes, dtype=object) for view in model.views]
            self.feature_names_in_ = np.concatenate(names)

    def _set_factor_attributes(self, model: FittedModel) -> None:
        factors = model.factors
        self.n_factors_ = model.n_factors
        self.components_ = model.expand_to_input_genes(factors.loadings * model.gene_sds.astype(np.float32))
        self.support_ = model.expand_to_input_genes(factors.support)
        self.explained_variance_ratio_ = factors.variance_explained
        self.view_variance_ = tables.build_view_variance_table(model)
        self.atlas_ids_ = model.atlas_ids
        self.evidence_ = factors.evidence
        self.replicability_ = factors.replicability
        self.factor_correlation_ = factors.correlation

    def _set_record_attributes(self, model: FittedModel) -> None:
        record = model.fit_record
        self.objective_ = record.objective
        self.n_iter_ = len(record.objective)
        self.converged_ = record.converged
        self.notices_ = get_messages(record.diagnostics, Severity.INFO)
        self.notices_ += get_messages(record.diagnostics, Severity.WARNING)
        if model.alignment is not None:
            self.notices_ += get_messages(model.alignment.diagnostics)

    def _set_gibbs_attributes(self, model: FittedModel) -> None:
        self.membership_ = None
        self.components_interval_ = None
        self.diagnostics_ = None
        if model.uncertainty is None:
            return
        self.membership_ = model.expand_to_input_genes(model.uncertainty.membership)
        intervals = compute_loading_intervals(model)
        self.components_interval_ = np.stack([model.expand_to_input_genes(bounds) for bounds in intervals])
        self.diagnostics_ = tables.build_convergence_table(model)

    def _set_ibp_attributes(self, model: FittedModel) -> None:
        self.gene_selection_ = None
        self.n_factors_posterior_ = None
        self.likelihood_power_ = None
        self.tree_ = None
        self.tree_support_ = None
        ibp = model.ibp
        if ibp is None:
            return
        self.gene_selection_ = model.expand_to_input_genes(ibp.gene_selection[None])[0]
        self.n_factors_posterior_ = tables.build_factor_count_table(ibp)["probability"]
        self.likelihood_power_ = ibp.likelihood_power
        if ibp.tree is not None:
            self.tree_ = ibp.tree.linkage
            self.tree_support_ = ibp.tree.support
